// `core::Rotary`. A phase counts 2^-32 turns, so whole turns wrap away and no angle loses digits as positions grow.

struct Rotary {
    // For each pair: its phases after 1 and after 1,024 positions, and the cosine and the sine after 1.
    table: u32,
    split_pairs: u32,
    unused: vec2u,
}

fn pair_dimensions(rotary: Rotary, pair: u32) -> vec2u {
    return select(vec2(2u * pair, 2u * pair + 1u), vec2(pair, pair + rotary.split_pairs), pair < rotary.split_pairs);
}

// The cosine and the sine, to 1e-6. WGSL's own need only be right to 5e-4.
fn direction_at(entry: vec4u, position: u32) -> vec2f {
    let phase = entry.x * (position % 1024u) + entry.y * (position / 1024u);
    // From the nearest half turn.
    let x = f32(bitcast<i32>(phase << 1u)) * (3.14159265359 * 0x1p-32);
    let xx = x * x;
    let cosine = 1.0 + xx * (-1.0 / 2.0 + xx * (1.0 / 24.0 + xx * (-1.0 / 720.0 + xx * (1.0 / 40320.0 - xx * 2.7069e-7))));
    let sine = 1.0 + xx * (-1.0 / 6.0 + xx * (1.0 / 120.0 + xx * (-1.0 / 5040.0 + xx * (1.0 / 362880.0 - xx * 2.4660e-8))));
    let sign = (phase + 0x40000000u) & 0x80000000u;
    return bitcast<vec2f>(bitcast<vec2u>(vec2(cosine, x * sine)) ^ vec2(sign));
}

fn turn(pair: vec2f, direction: vec2f) -> vec2f {
    return vec2(pair.x * direction.x - pair.y * direction.y, pair.x * direction.y + pair.y * direction.x);
}
