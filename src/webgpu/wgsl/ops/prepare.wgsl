// Writes the query records of lib/query_layout.wgsl. A workgroup takes one block of four rows of one KV head.

struct Params {
    // Of the source, in elements: between queries, heads and dimensions.
    strides: vec3u,
    // The head size before it was padded.
    dim: u32,
    // A tile is two entries, of which the first is (first query in the source, first row's head, rows, slots).
    tiles: u32,
    row_blocks: u32,
    kv_heads: u32,
    group: u32,
    query_stride: u32,
    scale: f32,
    // Tables with a word for each head and dimension, or NONE.
    query_bias: u32,
    key_scale: u32,
    key_bias: u32,
    flips: u32,
    hartley: u32,
}

@group(0) @binding(2) var<storage, read> source: array<u32>;
@group(0) @binding(3) var<storage, read_write> queries: array<vec4u>;

const THREADS = 128u;
const KEY_DIM = DIM;

alias WorkItem = vec4f;
var<workgroup> work: array<WorkItem, DIM>;
var<workgroup> partial_results: array<vec4u, QUERY_SLICES>;

fn query_element(tile: vec4u, kv_head: u32, row: u32, j: u32) -> f32 {
    if row >= tile.z || j >= params.dim {
        return 0.0;
    }
    let head = kv_head * params.group + (tile.y + row) % params.group;
    let index = tile.x + dot(vec3((tile.y + row) / params.group, head, j), params.strides);
    return unpack_element(SOURCE_DTYPE, source[index / elements_per_word(SOURCE_DTYPE)], index)
        + table_float(params.query_bias, head * params.dim + j, 0.0);
}

fn slice_of_work(slice: u32) -> mat4x4f {
    if slice >= DIM / 4u {
        return mat4x4f();
    }
    return mat4x4(work[4u * slice], work[4u * slice + 1u], work[4u * slice + 2u], work[4u * slice + 3u]);
}

// Compared as bits, NaN is the largest magnitude; it then makes the step, and so the whole row, NaN.
fn magnitude_bits(x: vec4f) -> vec4u {
    return bitcast<vec4u>(x) & vec4(0x7fffffffu);
}

fn write_digits(thread: u32, record: u32, stage: u32) {
    for (var slice = thread; slice < QUERY_SLICES; slice += THREADS) {
        let terms = slice_of_work(slice);
        partial_results[slice] = max(max(magnitude_bits(terms[0]), magnitude_bits(terms[1])),
                                     max(magnitude_bits(terms[2]), magnitude_bits(terms[3])));
    }
    workgroupBarrier();
    var largest = bitcast<vec4u>(vec4(1e-30f));
    for (var slice = 0u; slice < QUERY_SLICES; slice++) {
        largest = max(largest, partial_results[slice]);
    }
    let step = bitcast<vec4f>(largest) / DIGIT_RANGE;
    workgroupBarrier();
    for (var slice = thread; slice < QUERY_SLICES; slice += THREADS) {
        let terms = slice_of_work(slice);
        let digits = to_digits(mat4x4(terms[0] / step, terms[1] / step, terms[2] / step, terms[3] / step));
        queries[record + query_digits_at(stage, slice)] = digits.high;
        queries[record + query_digits_at(stage, slice) + 1u] = digits.low;
        partial_results[slice] = bitcast<vec4u>(sum_of(digits));
    }
    workgroupBarrier();
    if thread == 0u {
        var sum = vec4f();
        for (var slice = 0u; slice < QUERY_SLICES; slice++) {
            sum += bitcast<vec4f>(partial_results[slice]);
        }
        queries[record + query_step_at(stage)] = bitcast<vec4u>(step);
        queries[record + query_step_at(stage) + 1u] = bitcast<vec4u>(sum);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let kv_head = workgroup.x;
    let tile = tables[params.tiles + workgroup.y / params.row_blocks * 2u];
    let row = workgroup.y % params.row_blocks * 4u;
    let record = (workgroup.y * params.kv_heads + kv_head) * params.query_stride;
    for (var j = thread; j < DIM; j += THREADS) {
        work[j] = params.scale * vec4(query_element(tile, kv_head, row, j), query_element(tile, kv_head, row + 1u, j),
                                      query_element(tile, kv_head, row + 2u, j), query_element(tile, kv_head, row + 3u, j));
        let key_scale = table_float(params.key_scale, kv_head * params.dim + min(j, params.dim - 1u), 1.0);
        queries[record + j] = bitcast<vec4u>(work[j] * key_scale);
    }
    workgroupBarrier();
    if thread == 0u {
        var offset = vec4f();
        for (var j = 0u; j < params.dim && params.key_bias != NONE; j++) {
            offset += work[j] * table_float(params.key_bias, kv_head * params.dim + j, 0.0);
        }
        queries[record + QUERY_OFFSET] = bitcast<vec4u>(offset);
    }
    for (var stage = 0u; stage < STAGES; stage++) {
        rotate(thread, 1u, stage);
        for (var j = thread; j < DIM && stage == 0u; j += THREADS) {
            queries[record + rotated_query_at(j)] = bitcast<vec4u>(work[j]);
        }
        write_digits(thread, record, stage);
    }
}
