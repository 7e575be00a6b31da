// `attend` reads the caller's queries, and makes the records itself, in workgroup memory. For a few rows, repeating that
// in every workgroup takes less time than a dispatch would.

// Items STAGED_FIRST and up of each block's record: what these keys need of it. Where that leaves out the queries
// themselves, item QUERY_OFFSET has their places in the source.
var<workgroup> staged_queries: array<vec4u, ROW_BLOCKS * STAGED_ITEMS>;

fn query_item(query: u32, index: u32) -> vec4u {
    return staged_queries[query + index - STAGED_FIRST];
}

fn set_query_item(query: u32, index: u32, item: vec4u) {
    staged_queries[query + index - STAGED_FIRST] = item;
}

fn source_element(index: u32) -> f32 {
    let word = index / elements_per_word(params.source_dtype);
    return unpack_element(params.source_dtype, queries[word / 4u][word % 4u], index);
}

// `rows` are the rows' places in the source.
fn source_item(rows: vec4u, j: u32) -> vec4f {
    let at = rows + min(j, params.source_dim - 1u) * params.source_strides.z;
    let elements = vec4(source_element(at.x), source_element(at.y), source_element(at.z), source_element(at.w));
    return select(vec4f(), elements * params.scale, j < params.source_dim);
}

// Before any rotation.
fn query_channel(query: u32, j: u32) -> vec4f {
    if STAGED_FIRST == 0u {
        return bitcast<vec4f>(query_item(query, j));
    }
    return source_item(query_item(query, QUERY_OFFSET), j);
}

// Returns what `query_item` takes.
fn load_query(thread: u32, item: Item, source_rows: vec4u) -> u32 {
    let block = thread / BLOCK_THREADS;
    let query = block * STAGED_ITEMS;
    for (var j = thread % BLOCK_THREADS; j < DIM; j += BLOCK_THREADS) {
        let elements = source_item(source_rows, j);
        if STAGED_FIRST == 0u {
            set_query_item(query, j, bitcast<vec4u>(elements));
        }
        if QUERY_STAGES > 0u {
            set_work(block * DIM + j, elements);
        }
    }
    if thread % BLOCK_THREADS == 0u {
        set_query_item(query, QUERY_OFFSET, select(source_rows, vec4u(), STAGED_FIRST == 0u));
    }
    return query;
}

// For quantized keys it has a barrier.
fn rotate_query(workgroup: Workgroup, thread: u32, query: u32) {
    if QUERY_STAGES > 0u {
        rotate_and_digitise(workgroup, thread, query);
    }
}
