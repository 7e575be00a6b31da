// Floats as operands of byte dot products: x = step * (256 * high + low), with two signed bytes. One byte is too
// coarse for real queries, and would drop the small weights beside a large one.

const DIGIT_RANGE = 32512.0;

// Four rows; each word holds the digits of four consecutive terms of a sum.
struct Digits {
    high: vec4u,
    low: vec4u,
}

fn largest_term(terms: mat4x4f) -> vec4f {
    return max(max(abs(terms[0]), abs(terms[1])), max(abs(terms[2]), abs(terms[3])));
}

// No step is so small that it has no inverse.
fn step_for(largest: vec4f) -> vec4f {
    return max(largest / DIGIT_RANGE, vec4(0x1p-125f));
}

// Rounds x, within +-DIGIT_RANGE, and adds 128 so that `low` can be negative. Adding 1.5 * 2^23 leaves the nearest
// integer in the low bits, at a quarter of the cost of a conversion.
fn biased_whole(x: vec4f) -> vec4u {
    return bitcast<vec4u>(x + (0x1.8p23f + 128.0)) & vec4(0xffffu);
}

// Column i of `terms` is term i of the four rows.
fn to_digits(terms: mat4x4f) -> Digits {
    let even = biased_whole(terms[0]) | (biased_whole(terms[2]) << vec4(16u));
    let odd = biased_whole(terms[1]) | (biased_whole(terms[3]) << vec4(16u));
    let mask = vec4(0x00ff00ffu);
    return Digits(((even >> vec4(8u)) & mask) | (odd & ~mask),
                  ((even & mask) | ((odd & mask) << vec4(8u))) ^ vec4(0x80808080u));
}

fn dot_rows(rows: vec4u, column: u32) -> vec4i {
    return vec4(dot4I8Packed(rows.x, column), dot4I8Packed(rows.y, column), dot4I8Packed(rows.z, column),
                dot4I8Packed(rows.w, column));
}

// Of 256 * high + low over the four terms.
fn sum_of(digits: Digits) -> vec4f {
    return vec4f(256 * dot_rows(digits.high, 0x01010101u) + dot_rows(digits.low, 0x01010101u));
}
