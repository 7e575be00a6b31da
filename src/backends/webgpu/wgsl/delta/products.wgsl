// The products of each token's S and H with vectors over the values, which the gradients of q, k and g need. Once the
// scan has found every r and d_update, the rows of a state never meet and no token waits for a sum. So a workgroup
// takes 64 rows of one chunk, and replays S from the chunk's start and then H from its end.
//
// A thread has four rows, and of those every eighth quad of columns: QUADS in all.

struct Params {
    sizes: Sizes,
    workspace: Workspace,
    // As in gradients.wgsl.
    chunks: u32,
}

const GROUPS = 8u;
const ROW_QUADS = 16u;
const THREADS = GROUPS * ROW_QUADS;
const VALUE_QUADS = GROUPS * QUADS;
// The tokens between two barriers. Each thread loads at most one quad of their vectors.
const STAGE = min(2u, THREADS / VALUE_QUADS);

// The vectors of a token, in the order of their products.
const D_OUT = 0u;
const D_UPDATE = 1u;
const ERROR = 2u;

@group(0) @binding(2) var<storage, read_write> workspace: array<vec4f>;

var<workgroup> vectors: array<vec4f, STAGE * 3u * VALUE_QUADS>;
var<workgroup> shares: array<vec4f, STAGE * 2u * THREADS>;

var<private> blocks: array<mat4x4f, QUADS>;

struct Seat {
    head: u32,
    group: u32,
    row_quad: u32,
    // Beyond the last row, a thread repeats it and writes nothing.
    is_real: bool,
    // The chunk's last token. S is left decayed by it, but without its update.
    last: u32,
}

fn load_block(seat: Seat, start: u32, chunk: u32, i: u32) -> mat4x4f {
    let at = state_row(start, chunk, seat.head, 4u * seat.row_quad) + i * GROUPS + seat.group;
    return transpose(mat4x4(workspace[at], workspace[at + VALUE_QUADS], workspace[at + 2u * VALUE_QUADS],
                            workspace[at + 3u * VALUE_QUADS]));
}

fn add_product(sum: vec4f, block: mat4x4f, x: vec4f) -> vec4f {
    return fma(block[3], x.wwww, fma(block[2], x.zzzz, fma(block[1], x.yyyy, fma(block[0], x.xxxx, sum))));
}

fn add_outer(block: mat4x4f, rows: vec4f, x: vec4f) -> mat4x4f {
    return mat4x4(fma(rows, x.xxxx, block[0]), fma(rows, x.yyyy, block[1]), fma(rows, x.zzzz, block[2]),
                  fma(rows, x.wwww, block[3]));
}

fn sum_of_groups(part: u32, thread: u32) -> vec4f {
    var sum = vec4f();
    for (var group = 0u; group < GROUPS; group++) {
        sum += shares[part * THREADS + group * ROW_QUADS + thread % ROW_QUADS];
    }
    return sum;
}

fn token_of(first: u32, j: u32, is_reverse: bool) -> u32 {
    return first + select(j, STAGE - 1u - j, is_reverse);
}

// Tokens [first, first + STAGE), for S or, in reverse, for H.
fn replay(seat: Seat, thread: u32, first: u32, is_reverse: bool) {
    let w = params.workspace;
    let loaded = thread / (THREADS / STAGE);
    let column = thread % (THREADS / STAGE);
    var gates: array<vec4f, STAGE>;
    var keys: array<vec4f, STAGE>;
    var queries: array<vec4f, STAGE>;
    for (var j = 0u; j < STAGE; j++) {
        let token = token_of(first, j, is_reverse);
        let at = key_row(0u, seat.head / params.sizes.group, token) + seat.row_quad;
        gates[j] = workspace[w.gates + slot_of(seat.head, token)];
        keys[j] = workspace[w.keys + at];
        if is_reverse {
            queries[j] = workspace[w.queries + at];
        }
    }
    if column < VALUE_QUADS {
        let at = value_row(0u, seat.head, token_of(first, loaded, is_reverse)) + column;
        vectors[(3u * loaded + D_OUT) * VALUE_QUADS + column] = workspace[w.d_out + at];
        vectors[(3u * loaded + D_UPDATE) * VALUE_QUADS + column] = workspace[w.d_update + at];
        vectors[(3u * loaded + ERROR) * VALUE_QUADS + column] = workspace[w.values + at];
    }
    workgroupBarrier();

    for (var j = 0u; j < STAGE; j++) {
        let decay = gates[j].x;
        let key = select(f32(first + j != seat.last), -decay, is_reverse) * gates[j].y * keys[j];
        let query = decay * queries[j];
        var sums = array(vec4f(), vec4f());  // Without a value, wgpu clears it only on the first pass of the loop.
        for (var i = 0u; i < QUADS; i++) {
            let at = 3u * j * VALUE_QUADS + i * GROUPS + seat.group;
            let d_out = vectors[at + D_OUT * VALUE_QUADS];
            let d_update = vectors[at + D_UPDATE * VALUE_QUADS];
            let error = vectors[at + ERROR * VALUE_QUADS];
            if is_reverse {
                sums[0] = add_product(sums[0], blocks[i], error);
                blocks[i] = add_outer(add_outer(blocks[i] * decay, query, d_out), key, d_update);
            } else {
                sums[0] = add_product(sums[0], blocks[i], d_out);
                sums[1] = add_product(sums[1], blocks[i], d_update);
                blocks[i] = add_outer(blocks[i] * decay, key, error);
            }
        }
        shares[j * THREADS + thread] = sums[0];
        if !is_reverse {
            shares[(STAGE + j) * THREADS + thread] = sums[1];
        }
    }
    workgroupBarrier();

    if seat.is_real && seat.group < select(2u * STAGE, STAGE, is_reverse) {
        let product = select(seat.group / STAGE, ERROR, is_reverse);
        let row = product_row(product, seat.head, token_of(first, seat.group % STAGE, is_reverse));
        workspace[row + seat.row_quad] = sum_of_groups(seat.group, thread);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let w = params.workspace;
    let chunk = workgroup.y;
    let count = tables[params.chunks + 2u * chunk].w;
    let length = (count + STAGE - 1u) / STAGE * STAGE;
    let slices = (w.key_quads + ROW_QUADS - 1u) / ROW_QUADS;
    let row_quad = workgroup.x % slices * ROW_QUADS + thread % ROW_QUADS;
    let seat = Seat(workgroup.x / slices, thread / ROW_QUADS, min(row_quad, w.key_quads - 1u), row_quad < w.key_quads,
                    chunk * CHUNK + count - 1u);

    for (var i = 0u; i < QUADS; i++) {
        blocks[i] = load_block(seat, w.states, chunk, i);
    }
    for (var step = 0u; step < length; step += STAGE) {
        replay(seat, thread, chunk * CHUNK + step, false);
    }

    var overlap = vec4f();
    for (var i = 0u; i < QUADS; i++) {
        let gradient = load_block(seat, w.d_states, chunk, i);
        for (var j = 0u; j < 4u; j++) {
            overlap = fma(blocks[i][j], gradient[j], overlap);
        }
        blocks[i] = gradient;
    }
    workgroupBarrier();
    shares[thread] = overlap;
    workgroupBarrier();
    if seat.is_real && seat.group == 0u {
        workspace[end_row(chunk, seat.head) + seat.row_quad] = sum_of_groups(0u, thread);
    }

    for (var step = length; step > 0u; step -= STAGE) {
        replay(seat, thread, chunk * CHUNK + step - STAGE, true);
    }
}
