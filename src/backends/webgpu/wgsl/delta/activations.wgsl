// Reads the caller's g and beta and the parameters of a gate, for the two shaders of their activations:
//
//     g becomes -exp(a_log) softplus(g + dt_bias)        beta becomes beta_limit sigmoid(beta)

const G = 0u;
const BETA = 1u;
const A_LOG = 2u;
const DT_BIAS = 3u;

const THREADS = 256u;

struct Params {
    // For each input, its strides between rows, tokens and heads, and then its type.
    inputs: array<vec4u, 4>,
    // NONE for one that is absent. Without a_log, g stays as it is.
    starts: vec4u,
    heads: u32,
    row_tokens: u32,
    // Those that belong to a sequence, counted row after row.
    tokens: u32,
    // Zero to leave beta as it is.
    beta_limit: f32,
}

@group(0) @binding(2) var<storage, read> g_words: array<u32>;
@group(0) @binding(3) var<storage, read> beta_words: array<u32>;
@group(0) @binding(4) var<storage, read> a_log_words: array<u32>;
@group(0) @binding(5) var<storage, read> dt_bias_words: array<u32>;

fn is_given(input: u32) -> bool {
    return pick(params.starts, input) != NONE;
}

// Zero for an input that is absent.
fn element_of(input: u32, token: u32, head: u32) -> f32 {
    if !is_given(input) {
        return 0.0;
    }
    let tensor = params.inputs[input];
    let place = vec3(token / params.row_tokens, token % params.row_tokens, head);
    let index = pick(params.starts, input) + dot(place, tensor.xyz);
    let at = index >> u32(tensor.w != F32);
    var word: u32;
    switch input {
        case G: { word = g_words[at]; }
        case BETA: { word = beta_words[at]; }
        case A_LOG: { word = a_log_words[at]; }
        default: { word = dt_bias_words[at]; }
    }
    return unpack_element(tensor.w, word, index);
}

fn gate_input(token: u32, head: u32) -> f32 {
    return element_of(G, token, head) + element_of(DT_BIAS, token, head);
}

fn gate_factor(head: u32) -> f32 {
    return -exp(element_of(A_LOG, 0u, head));
}

fn sigmoid(x: f32) -> f32 {
    let small = exp(-abs(x));
    return select(small, 1.0, x > 0.0) / (1.0 + small);
}

// WGSL has no log1p, and log(1 + e) would lose the digits of a slow decay.
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    let series = e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e * (0.25 - 0.2 * e))));
    return max(x, 0.0) + select(log(1.0 + e), series, e < 0.0625);
}
