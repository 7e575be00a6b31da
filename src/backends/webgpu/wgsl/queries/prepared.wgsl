// `attend` reads the records that `prepare` has written.

const MAKES_QUERIES = false;

fn query_item(query: u32, index: u32) -> vec4u {
    return queries[query + index];
}

// Before any rotation.
fn query_channel(query: u32, j: u32) -> vec4f {
    return bitcast<vec4f>(query_item(query, j));
}

// Returns what `query_item` takes.
fn load_query(thread: u32, item: Item, source_rows: vec4u) -> u32 {
    return ((item.tile * ROW_BLOCKS + thread / BLOCK_THREADS) * params.kv_heads + item.head) * params.query_stride;
}

fn rotate_query(workgroup: Workgroup, thread: u32, query: u32) {
    workgroupBarrier();
}
