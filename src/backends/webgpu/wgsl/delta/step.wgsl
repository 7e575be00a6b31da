// One token of each sequence, straight from the caller's tensors: the state is read once and written once.

struct Params {
    sizes: Sizes,
    results: Results,
    // In these, sequences take the place of tokens.
    inputs: array<vec4u, 6>,
    state: Source,
    // Of q, k, v and the output; then of g and beta.
    starts: vec4u,
    gate_starts: vec2u,
    scale: f32,
    normalises: u32,
}

const RESULTS_BINDING = 8u;

var<workgroup> queries: array<vec4f, KEY_QUADS>;
var<workgroup> keys: array<vec4f, KEY_QUADS>;
// Each thread's share of (S^T k, S^T q), and each group's of (k . k, q . q, q . k).
var<workgroup> recalled_shares: array<vec4f, THREADS>;
var<workgroup> overlap_shares: array<vec3f, GROUPS>;

fn source_element(which: u32, index: u32) -> f32 {
    return bitcast<f32>(extra_words[index]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let s = params.sizes;
    let seat = take_seat(workgroup.y, workgroup.x, thread);
    load_columns(seat, 0u, params.state);
    let decay = decay_of(input_element(G, params.gate_starts.x, seat.sequence, seat.head, 0u, 1u));
    let beta = input_element(BETA, params.gate_starts.y, seat.sequence, seat.head, 0u, 1u);
    let value = vec2(input_element(V, params.starts.z, seat.sequence, seat.head, seat.column, s.value_dim),
                     input_element(V, params.starts.z, seat.sequence, seat.head, seat.column + 1u, s.value_dim));
    if thread < KEY_QUADS {
        queries[thread] = input_quad(Q, params.starts.x, seat.sequence, seat.head / s.group, thread, s.key_dim);
        keys[thread] = input_quad(K, params.starts.y, seat.sequence, seat.head / s.group, thread, s.key_dim);
    }
    workgroupBarrier();

    var query: Rows;
    var key: Rows;
    var overlap_share = vec3f();
    for (var i = 0u; i < QUADS; i++) {
        query[i] = queries[quad_of(seat, i)];
        key[i] = keys[quad_of(seat, i)];
        overlap_share += vec3(dot(key[i], key[i]), dot(query[i], query[i]), dot(query[i], key[i]));
    }
    forget(decay);
    recalled_shares[thread] = vec4(recall(&key), recall(&query));
    if seat.pair == 0u {
        overlap_shares[seat.group] = overlap_share;
    }
    workgroupBarrier();

    var recalled = vec4f();
    var overlaps = vec3f();
    for (var group = 0u; group < GROUPS; group++) {
        recalled += recalled_shares[group * PAIRS + seat.pair];
        overlaps += overlap_shares[group];
    }
    let key_factor = norm_factor(overlaps.x);
    let update = key_factor * beta * (value - key_factor * recalled.xy);
    learn(&key, update);
    store_columns(seat);
    if seat.group == 0u {
        let out = params.scale * norm_factor(overlaps.y) * (recalled.zw + overlaps.z * update);
        write_output(seat, params.starts.w, seat.sequence, out);
    }
}
