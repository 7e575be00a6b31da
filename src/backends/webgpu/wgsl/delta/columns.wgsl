// The columns of a state never meet, so a workgroup holds 32 of them in registers. A thread has two columns, and of
// those every eighth quad of rows: QUADS in all.

const GROUPS = 8u;
const PAIRS = 16u;
const THREADS = GROUPS * PAIRS;
const KEY_QUADS = GROUPS * QUADS;

// The entries of q or k that meet a thread's rows.
alias Rows = array<vec4f, QUADS>;

struct Seat {
    sequence: u32,
    head: u32,
    group: u32,
    // Within the workgroup, and then the first of its columns within the state.
    pair: u32,
    column: u32,
}

struct Source {
    // Between sequences, heads, rows and columns.
    strides: vec4u,
    // NONE for a state of zeros.
    start: u32,
    unused: vec2u,
}

struct Results {
    // Of the first sequence in `final_states`, which is row-major, or with `is_v_first` column-major; or NONE.
    final_start: u32,
    out_dtype: u32,
    // Between tokens and heads.
    out_strides: vec2u,
    is_v_first: u32,
    unused: vec2u,
}

@group(0) @binding(RESULTS_BINDING) var<storage, read_write> output: array<u32>;
@group(0) @binding(RESULTS_BINDING + 1u) var<storage, read_write> final_states: array<f32>;

var<private> left: Rows;
var<private> right: Rows;

fn take_seat(sequence: u32, workgroup: u32, thread: u32) -> Seat {
    let slices = (params.sizes.value_dim + 2u * PAIRS - 1u) / (2u * PAIRS);
    let pair = thread % PAIRS;
    return Seat(sequence, workgroup / slices, thread / PAIRS, pair, 2u * (workgroup % slices * PAIRS + pair));
}

fn quad_of(seat: Seat, i: u32) -> u32 {
    return i * GROUPS + seat.group;
}

// `source_element` is the kernel's own, and `which` is passed on to it.
fn load_columns(seat: Seat, which: u32, source: Source) {
    if source.start == NONE {
        return;
    }
    let last = vec2(params.sizes.key_dim, params.sizes.value_dim) - 1u;
    let start = source.start + dot(vec2(seat.sequence, seat.head), source.strides.xy);
    let columns = seat.column + vec2(0u, 1u);
    let starts = start + min(columns, last.yy) * source.strides.w;
    for (var i = 0u; i < QUADS; i++) {
        for (var j = 0u; j < 4u; j++) {
            let row = 4u * quad_of(seat, i) + j;
            let at = starts + min(row, last.x) * source.strides.z;
            let stored = vec2(source_element(which, at.x), source_element(which, at.y));
            let pair = select(vec2f(), stored, (columns <= last.yy) & vec2(row <= last.x));
            left[i][j] = pair.x;
            right[i][j] = pair.y;
        }
    }
}

fn store_columns(seat: Seat) {
    let s = params.sizes;
    if params.results.final_start == NONE || seat.column >= s.value_dim {
        return;
    }
    let start = params.results.final_start + (seat.sequence * s.heads + seat.head) * s.key_dim * s.value_dim;
    let strides = select(vec2(s.value_dim, 1u), vec2(1u, s.key_dim), params.results.is_v_first != 0u);
    for (var i = 0u; i < QUADS; i++) {
        for (var j = 0u; j < 4u; j++) {
            let row = 4u * quad_of(seat, i) + j;
            let at = start + dot(vec2(row, seat.column), strides);
            if row < s.key_dim {
                final_states[at] = left[i][j];
                if seat.column + 1u < s.value_dim {
                    final_states[at + strides.y] = right[i][j];
                }
            }
        }
    }
}

// This thread's share of S^T x.
fn recall(x: ptr<function, Rows>) -> vec2f {
    var of_left = left[0] * (*x)[0];
    var of_right = right[0] * (*x)[0];
    for (var i = 1u; i < QUADS; i++) {
        of_left = fma(left[i], (*x)[i], of_left);
        of_right = fma(right[i], (*x)[i], of_right);
    }
    return vec2(total(of_left), total(of_right));
}

fn forget(decay: f32) {
    for (var i = 0u; i < QUADS; i++) {
        left[i] *= decay;
        right[i] *= decay;
    }
}

// S += x y^T
fn learn(x: ptr<function, Rows>, y: vec2f) {
    for (var i = 0u; i < QUADS; i++) {
        left[i] = fma((*x)[i], y.xxxx, left[i]);
        right[i] = fma((*x)[i], y.yyyy, right[i]);
    }
}

fn write_output(seat: Seat, start: u32, token: u32, pair: vec2f) {
    if seat.column >= params.sizes.value_dim {
        return;
    }
    let at = start + dot(vec2(token, seat.head), params.results.out_strides) + seat.column;
    if params.results.out_dtype != F32 {
        output[at / 2u] = pack_pair(params.results.out_dtype, pair);
        return;
    }
    output[at] = bitcast<u32>(pair.x);
    if seat.column + 1u < params.sizes.value_dim {
        output[at + 1u] = bitcast<u32>(pair.y);
    }
}
