// The gradients of q, k and v, with threads placed as in pack.wgsl. With x = decay S d_out, y = decay beta S d_update
// and z = beta H r, each head adds
//
//     d_q = x + beta (r . d_out) k        d_k = z - y + beta (r . d_out) q
//
// and its g has the gradient of the next token's plus q . x - k . (y + z). A chunk's last token starts from `ends`
// instead, and has no z. Every term then has a decay as a factor, so nothing large cancels when the decay is strong.

struct Params {
    sizes: Sizes,
    workspace: Workspace,
    // Between tokens and heads: of d_q and d_k, then of d_v.
    strides: vec4u,
    // For each chunk: (d_q, d_k, d_v, its tokens) and (d_g, d_beta, 0, 0), each where its first token begins.
    chunks: u32,
    normalises: u32,
    // Of d_q, d_k and d_v.
    dtypes: vec4u,
}

const THREADS = 128u;
const TOKENS = THREADS / 16u;

@group(0) @binding(2) var<storage, read_write> workspace: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> d_q_words: array<u32>;
@group(0) @binding(4) var<storage, read_write> d_k_words: array<u32>;
@group(0) @binding(5) var<storage, read_write> d_v_words: array<u32>;

// To d_q, d_k or d_v, for `which` of 0, 1 or 2.
fn write_quad(which: u32, row: u32, quad: u32, dim: u32, elements: vec4f) {
    let dtype = pick(params.dtypes, which);
    let shift = u32(dtype != F32);
    let words = pack_four(dtype, elements);
    for (var i = 0u; i < 4u; i++) {
        if (i << shift) < 4u && 4u * quad + (i << shift) < dim {
            let at = ((row + 4u * quad) >> shift) + i;
            switch which {
                case 0u: { d_q_words[at] = words[i]; }
                case 1u: { d_k_words[at] = words[i]; }
                default: { d_v_words[at] = words[i]; }
            }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(builtins: Builtins, @builtin(local_invocation_index) thread: u32) {
    let workgroup = workgroup_of(builtins, thread);
    let s = params.sizes;
    let w = params.workspace;
    let starts = tables[params.chunks + 2u * workgroup.id.y];
    let key_head = workgroup.id.x / (CHUNK / TOKENS);
    let first = workgroup.id.x % (CHUNK / TOKENS) * TOKENS;
    if first >= starts.w {
        return;
    }
    let lane = thread % 16u;
    let is_real = first + thread / 16u < starts.w;
    let source = min(first + thread / 16u, starts.w - 1u);
    let token = workgroup.id.y * CHUNK + source;

    var query: array<vec4f, 4>;
    var key: array<vec4f, 4>;
    for (var i = 0u; i < 4u; i++) {
        if 16u * i + lane < w.key_quads {
            query[i] = workspace[key_row(w.queries, key_head, token) + 16u * i + lane];
            key[i] = workspace[key_row(w.keys, key_head, token) + 16u * i + lane];
        }
    }

    var d_query: array<vec4f, 4>;
    var d_key: array<vec4f, 4>;
    var own_weight = 0.0;
    for (var head = key_head * s.group; head < (key_head + 1u) * s.group; head++) {
        let gates = workspace[w.gates + slot_of(head, token)];
        var share = vec4f();
        for (var i = 0u; i < 4u; i++) {
            let quad = 16u * i + lane;
            if quad < w.key_quads {
                let x = gates.x * workspace[product_row(0u, head, token) + quad];
                let y = gates.x * gates.y * workspace[product_row(1u, head, token) + quad];
                let z = gates.y * workspace[product_row(2u, head, token) + quad];
                d_query[i] += x;
                d_key[i] += z - y;
                share.x += dot(query[i], x) - dot(key[i], select(y + z, y, source + 1u == starts.w));
            }
        }
        for (var quad = lane; quad < w.value_quads; quad += 16u) {
            let at = value_row(0u, head, token) + quad;
            let error = workspace[w.values + at];
            let d_update = workspace[w.d_update + at];
            share.y += dot(error, d_update);
            share.z += dot(error, workspace[w.d_out + at]);
            if is_real {
                let row = starts.z + dot(vec2(source, head), params.strides.zw);
                write_quad(2u, row, quad, s.value_dim, gates.y * d_update);
            }
        }
        let sums = sum_of_16(workgroup, thread, share);
        own_weight += gates.y * sums.z;
        if is_real && lane == 0u {
            workspace[w.d_gates + slot_of(head, token)] = sums;
        }
    }

    var share = vec4f();
    for (var i = 0u; i < 4u; i++) {
        d_query[i] += own_weight * key[i];
        d_key[i] += own_weight * query[i];
        share += vec4(dot(query[i], d_query[i]), dot(key[i], d_key[i]), 0.0, 0.0);
    }
    // Normalising takes away the part of a gradient that lies along its row.
    var along = vec4f();
    if params.normalises != 0u {
        along = sum_of_16(workgroup, thread, share);
    }
    if is_real {
        let factors = workspace[w.norms + slot_of(key_head, token)];
        let row = dot(vec2(source, key_head), params.strides.xy);
        for (var i = 0u; i < 4u; i++) {
            write_quad(0u, starts.x + row, 16u * i + lane, s.key_dim, factors.x * (d_query[i] - along.x * query[i]));
            write_quad(1u, starts.y + row, 16u * i + lane, s.key_dim, factors.y * (d_key[i] - along.y * key[i]));
        }
    }
}
