// Carries 32 columns of one head's state through a round's tokens, at one barrier a token:
//
//     r = v - decay S^T k              S = decay S + k (beta r)^T
//
// With BACKWARD it keeps r and each chunk's first state instead of making the output, and a second set of workgroups
// carries H the other way at the same time, which takes neither S nor r:
//
//     d_update = H^T k + (q . k) d_out     H = decay (H + q d_out^T - k (beta d_update)^T)
//
// Tokens pass through workgroup memory a stage at a time, while the next stage is already being loaded.

struct Params {
    sizes: Sizes,
    workspace: Workspace,
    results: Results,
    // The state before the round, and H after it.
    sources: array<Source, 2>,
    // For each sequence: (its first slot, its tokens, the start of its output, 0).
    pieces: u32,
    sequences: u32,
    // Which direction leaves its last state in `final_states`.
    last_direction: u32,
    scale: f32,
}

const RESULTS_BINDING = 5u;
const STAGE = 4u;
// The threads that load one token's q and k.
const LOADERS = THREADS / STAGE;
const LOADS = (KEY_QUADS + LOADERS - 1u) / LOADERS;

@group(0) @binding(2) var<storage, read> first_states: array<f32>;
@group(0) @binding(3) var<storage, read> last_gradients: array<f32>;
@group(0) @binding(4) var<storage, read_write> workspace: array<vec2f>;

var<workgroup> queries: array<vec4f, STAGE * KEY_QUADS>;
var<workgroup> keys: array<vec4f, STAGE * KEY_QUADS>;
var<workgroup> values: array<vec2f, STAGE * PAIRS>;
var<workgroup> gates: array<vec4f, STAGE>;
// Tokens take turns with the two halves of the first. The second is summed only when a stage is over.
var<workgroup> key_shares: array<vec2f, 2u * THREADS>;
var<workgroup> query_shares: array<vec2f, select(STAGE * THREADS, 1u, BACKWARD)>;

struct Walk {
    first: u32,
    // Whole stages.
    length: u32,
    is_reverse: bool,
}

// A thread's part of a stage. Group j has the value and the gates of token j, and writes that token's result.
struct Loaded {
    query: array<vec4f, LOADS>,
    key: array<vec4f, LOADS>,
    value: vec2f,
    gates: vec4f,
}

fn source_element(direction: u32, index: u32) -> f32 {
    if direction == 0u {
        return first_states[index];
    }
    return last_gradients[index];
}

fn quad_at(index: u32) -> vec4f {
    return vec4(workspace[2u * index], workspace[2u * index + 1u]);
}

fn token_at(walk: Walk, step: u32) -> u32 {
    return walk.first + select(step, walk.length - 1u - step, walk.is_reverse);
}

fn pair_index(seat: Seat, row: u32) -> u32 {
    return 2u * row + seat.column / 2u;
}

fn load_stage(seat: Seat, thread: u32, walk: Walk, step: u32) -> Loaded {
    let w = params.workspace;
    var loaded: Loaded;
    let row = key_row(0u, seat.head / params.sizes.group, token_at(walk, step + thread / LOADERS));
    for (var i = 0u; i < LOADS; i++) {
        let quad = row + min(i * LOADERS + thread % LOADERS, KEY_QUADS - 1u);
        loaded.query[i] = quad_at(w.queries + quad);
        loaded.key[i] = quad_at(w.keys + quad);
    }
    if seat.group < STAGE {
        let token = token_at(walk, step + seat.group);
        let start = select(w.values, w.d_out, walk.is_reverse);
        loaded.value = workspace[pair_index(seat, value_row(start, seat.head, token))];
        loaded.gates = quad_at(w.gates + slot_of(seat.head, token));
    }
    return loaded;
}

fn share_stage(seat: Seat, thread: u32, loaded: ptr<function, Loaded>) {
    for (var i = 0u; i < LOADS; i++) {
        let quad = i * LOADERS + thread % LOADERS;
        if quad < KEY_QUADS {
            queries[thread / LOADERS * KEY_QUADS + quad] = (*loaded).query[i];
            keys[thread / LOADERS * KEY_QUADS + quad] = (*loaded).key[i];
        }
    }
    if seat.group < STAGE {
        values[thread] = (*loaded).value;
        if seat.pair == 0u {
            gates[seat.group] = (*loaded).gates;
        }
    }
}

fn keep_state(seat: Seat, start: u32, chunk: u32) {
    for (var i = 0u; i < QUADS; i++) {
        for (var j = 0u; j < 4u; j++) {
            let row = state_row(start, chunk, seat.head, 4u * quad_of(seat, i) + j);
            workspace[pair_index(seat, row)] = vec2(left[i][j], right[i][j]);
        }
    }
}

// Takes token j of the stage, and returns its r, or in reverse its d_update. All that does not need the sum over the
// groups comes before the barrier, so that the next stage may be shared as soon as the last barrier is passed.
fn advance(seat: Seat, thread: u32, j: u32, is_reverse: bool) -> vec2f {
    let decay = gates[j].x;
    let beta = gates[j].y;
    let overlap = gates[j].z;
    let value = values[j * PAIRS + seat.pair];
    var key: Rows;
    for (var i = 0u; i < QUADS; i++) {
        key[i] = keys[j * KEY_QUADS + quad_of(seat, i)];
    }
    key_shares[j % 2u * THREADS + thread] = recall(&key);
    var query: Rows;
    if !BACKWARD || is_reverse {
        for (var i = 0u; i < QUADS; i++) {
            query[i] = queries[j * KEY_QUADS + quad_of(seat, i)];
        }
    }
    if !BACKWARD {
        query_shares[j * THREADS + thread] = recall(&query);
    }
    workgroupBarrier();

    var shares: array<vec2f, GROUPS>;
    for (var group = 0u; group < GROUPS; group++) {
        shares[group] = key_shares[j % 2u * THREADS + group * PAIRS + seat.pair];
    }
    forget(decay);  // While those are on their way.
    if is_reverse {
        learn(&query, decay * value);
    }
    let recalled = ((shares[0] + shares[1]) + (shares[2] + shares[3]))
        + ((shares[4] + shares[5]) + (shares[6] + shares[7]));
    let result = select(value - decay * recalled, recalled + overlap * value, is_reverse);
    learn(&key, select(beta, -decay * beta, is_reverse) * result);
    return result;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let w = params.workspace;
    let direction = workgroup.y / params.sequences;
    let piece = tables[params.pieces + workgroup.y % params.sequences];
    let length = (piece.y + STAGE - 1u) / STAGE * STAGE;
    let is_reverse = BACKWARD && direction == 1u;
    let walk = Walk(piece.x, length, is_reverse);
    let seat = take_seat(workgroup.y % params.sequences, workgroup.x, thread);
    load_columns(seat, direction, params.sources[direction]);

    var loaded: Loaded;
    if length > 0u {
        loaded = load_stage(seat, thread, walk, 0u);
    }
    for (var step = 0u; step < length; step += STAGE) {
        share_stage(seat, thread, &loaded);
        let own_gates = loaded.gates;
        workgroupBarrier();
        loaded = load_stage(seat, thread, walk, min(step + STAGE, length - STAGE));
        let first = token_at(walk, step);
        if BACKWARD && (step == 0u || first % CHUNK == select(0u, CHUNK - 1u, is_reverse)) {
            keep_state(seat, select(w.states, w.d_states, is_reverse), first / CHUNK);
        }

        var own_result = vec2f();
        for (var j = 0u; j < STAGE; j++) {
            let result = advance(seat, thread, j, is_reverse);
            own_result = select(own_result, result, seat.group == j);
        }

        if BACKWARD && seat.group < STAGE {
            let row = value_row(select(w.values, w.d_update, is_reverse), seat.head, token_at(walk, step + seat.group));
            workspace[pair_index(seat, row)] = own_result;
        }
        if !BACKWARD && seat.group < STAGE && step + seat.group < piece.y {
            var recalled = vec2f();
            for (var group = 0u; group < GROUPS; group++) {
                recalled += query_shares[seat.group * THREADS + group * PAIRS + seat.pair];
            }
            let out = params.scale * (own_gates.x * recalled + own_gates.y * own_gates.z * own_result);
            write_output(seat, piece.z, step + seat.group, out);
        }
    }
    if direction == params.last_direction {
        store_columns(seat);
    }
}
