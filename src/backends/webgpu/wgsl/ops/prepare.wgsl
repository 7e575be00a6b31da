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
const BLOCK_THREADS = THREADS;
const KEY_DIM = DIM;

alias WorkItem = vec4f;
alias WorkBits = vec4u;
var<workgroup> exchange: array<WorkBits, DIM>;

fn set_query_item(query: u32, index: u32, item: vec4u) {
    queries[query + index] = item;
}

fn query_element(tile: vec4u, kv_head: u32, row: u32, j: u32) -> f32 {
    if row >= tile.z || j >= params.dim {
        return 0.0;
    }
    let head = kv_head * params.group + (tile.y + row) % params.group;
    let index = tile.x + dot(vec3((tile.y + row) / params.group, head, j), params.strides);
    return unpack_element(SOURCE_DTYPE, source[index / elements_per_word(SOURCE_DTYPE)], index)
        + table_float(params.query_bias, head * params.dim + j, 0.0);
}

@compute @workgroup_size(THREADS)
fn main(builtins: Builtins, @builtin(local_invocation_index) thread: u32) {
    let workgroup = workgroup_of(builtins, thread);
    let kv_head = workgroup.id.x;
    let tile = tables[params.tiles + workgroup.id.y / params.row_blocks * 2u];
    if tile.z == 0u {
        return;
    }
    let row = workgroup.id.y % params.row_blocks * 4u;
    let record = (workgroup.id.y * params.kv_heads + kv_head) * params.query_stride;
    if QUERY_STAGES > 0u {
        load_flips(thread);
    }
    for (var j = thread; j < DIM; j += THREADS) {
        let item = params.scale * vec4(query_element(tile, kv_head, row, j), query_element(tile, kv_head, row + 1u, j),
                                       query_element(tile, kv_head, row + 2u, j), query_element(tile, kv_head, row + 3u, j));
        let key_scale = table_float(params.key_scale, kv_head * params.dim + min(j, params.dim - 1u), 1.0);
        set_work(j, item);
        set_query_item(record, j, bitcast<vec4u>(item * key_scale));
    }
    workgroupBarrier();
    if thread == 0u {
        var offset = vec4f();
        for (var j = 0u; j < params.dim && params.key_bias != NONE; j++) {
            offset += work(j) * table_float(params.key_bias, kv_head * params.dim + j, 0.0);
        }
        set_query_item(record, QUERY_OFFSET, bitcast<vec4u>(offset));
    }
    rotate_and_digitise(workgroup, thread, record);
}
