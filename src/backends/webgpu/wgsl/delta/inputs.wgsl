// Reads the caller's tensors, of any strides and float type. `params.inputs` has, for each, its strides between tokens,
// heads and dimensions, and then its type.

const Q = 0u;
const K = 1u;
const V = 2u;
const G = 3u;
const BETA = 4u;
// The gradient of the output, or a step's state.
const EXTRA = 5u;

const NORM_FLOOR = 1e-6;

@group(0) @binding(2) var<storage, read> q_words: array<u32>;
@group(0) @binding(3) var<storage, read> k_words: array<u32>;
@group(0) @binding(4) var<storage, read> v_words: array<u32>;
@group(0) @binding(5) var<storage, read> g_words: array<u32>;
@group(0) @binding(6) var<storage, read> beta_words: array<u32>;
@group(0) @binding(7) var<storage, read> extra_words: array<u32>;

fn input_word(input: u32, index: u32) -> u32 {
    switch input {
        case Q: { return q_words[index]; }
        case K: { return k_words[index]; }
        case V: { return v_words[index]; }
        case G: { return g_words[index]; }
        case BETA: { return beta_words[index]; }
        default: { return extra_words[index]; }
    }
}

// Zero from `dim` on.
fn input_element(input: u32, start: u32, token: u32, head: u32, j: u32, dim: u32) -> f32 {
    let tensor = params.inputs[input];
    let index = start + dot(vec3(token, head, min(j, dim - 1u)), tensor.xyz);
    return select(0.0, unpack_element(tensor.w, input_word(input, index >> u32(tensor.w != F32)), index), j < dim);
}

fn input_quad(input: u32, start: u32, token: u32, head: u32, quad: u32, dim: u32) -> vec4f {
    let j = 4u * quad;
    return vec4(input_element(input, start, token, head, j, dim), input_element(input, start, token, head, j + 1u, dim),
                input_element(input, start, token, head, j + 2u, dim),
                input_element(input, start, token, head, j + 3u, dim));
}

// exp(g). An error in a slow decay is repeated over many tokens, and a GPU's own exp may be off by several bits.
fn decay_of(g: f32) -> f32 {
    if abs(g) < 0.0625 {
        return 1.0 + g * (1.0 + g * (0.5 + g * (1.0 / 6.0 + g / 24.0)));
    }
    return select(exp(g), 0.0, bitcast<u32>(g) == NEGATIVE_INFINITY);
}

// Of a row of q or k with this sum of squares.
fn norm_factor(squares: f32) -> f32 {
    return select(1.0, inverseSqrt(squares + NORM_FLOOR), params.normalises != 0u);
}
