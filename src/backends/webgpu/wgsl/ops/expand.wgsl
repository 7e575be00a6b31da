// Adds scaled residuals to their basis rows and applies RoPE. A workgroup takes one token, and a thread one pair of
// dimensions in every head.

struct Params {
    rotary: Rotary,
    // For each: its strides between heads and between dimensions, and its type.
    basis: vec4u,
    residuals: vec4u,
    scales: vec4u,
    // For each token: where its basis row, residual row and scales (or NONE) begin, and its position.
    tokens: u32,
    heads: u32,
    dim: u32,
    turning_pairs: u32,
    // Each pair's phase after EPOCH positions. With it, the rounding of the other phases never adds up for longer.
    epoch_phases: u32,
    attention_factor: f32,
    default_scale: f32,
}

const THREADS = 64u;
const EPOCH = 1u << 20u;

@group(0) @binding(2) var<storage, read> basis: array<u32>;
@group(0) @binding(3) var<storage, read> residuals: array<u32>;
@group(0) @binding(4) var<storage, read> scales: array<u32>;
@group(0) @binding(5) var<storage, read_write> expanded: array<f32>;

fn scale_of(token: vec4u, head: u32) -> f32 {
    if token.z == NONE {
        return params.default_scale;
    }
    let index = token.z + head * params.scales.x;
    return unpack_element(params.scales.z, scales[index / elements_per_word(params.scales.z)], index);
}

fn element(token: vec4u, head: u32, j: u32, scale: f32) -> f32 {
    let b = token.x + head * params.basis.x + j * params.basis.y;
    let r = token.y + head * params.residuals.x + j * params.residuals.y;
    return unpack_element(params.basis.z, basis[b / elements_per_word(params.basis.z)], b) +
           scale * unpack_element(I8, residuals[r / 4u], r);
}

fn direction_of(pair: u32, position: u32) -> vec2f {
    return turn(direction_at(tables[params.rotary.table + pair], position % EPOCH),
                direction_at(vec4(table_word(params.epoch_phases, pair), 0u, 0u, 0u), position / EPOCH));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let token = tables[params.tokens + workgroup.x];
    for (var pair = thread; 2u * pair < params.dim; pair += THREADS) {
        // The last of an odd number of dimensions pairs with itself.
        let j = min(pair_dimensions(params.rotary, pair), vec2(params.dim - 1u));
        let turns = pair < params.turning_pairs;
        var direction = vec2f();
        if turns {
            direction = params.attention_factor * direction_of(pair, token.w);
        }
        for (var head = 0u; head < params.heads; head++) {
            let scale = scale_of(token, head);
            let plain = vec2(element(token, head, j.x, scale), element(token, head, j.y, scale));
            let result = select(plain, turn(plain, direction), turns);
            let row = (workgroup.x * params.heads + head) * params.dim;
            expanded[row + j.x] = result.x;
            expanded[row + j.y] = result.y;
        }
    }
}
