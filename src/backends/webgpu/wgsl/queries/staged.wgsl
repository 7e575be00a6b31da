// `attend` reads the caller's queries, and makes the records itself, in workgroup memory. For a few rows, repeating that
// in every workgroup takes less time than a dispatch would.

const MAKES_QUERIES = true;

// Items STAGED_FIRST and up of each block's record: what these keys need of it. Where that leaves out the queries
// themselves, item QUERY_OFFSET has their places in the source.
var<workgroup> staged_queries: array<vec4u, ROW_BLOCKS * STAGED_ITEMS>;

fn query_item(query: u32, index: u32) -> vec4u {
    return staged_queries[query + index - STAGED_FIRST];
}

fn set_query_item(query: u32, index: u32, item: vec4u) {
    staged_queries[query + index - STAGED_FIRST] = item;
}

fn source_word(word: u32) -> u32 {
    return queries[word / 4u][word % 4u];
}

// All four loads come before any branch on the type, so that they are in flight together.
fn source_elements(at: vec4u) -> vec4f {
    let places = select(at / 2u, at, params.source_dtype == F32);
    let words = vec4(source_word(places.x), source_word(places.y), source_word(places.z), source_word(places.w));
    let halves = words >> (16u * (at % 2u));
    let pairs = (halves.xz & vec2(0xffffu)) | (halves.yw << vec2(16u));
    return select(unpack_four(params.source_dtype, pairs), bitcast<vec4f>(words), params.source_dtype == F32);
}

// `rows` are the rows' places in the source.
fn source_item(rows: vec4u, j: u32) -> vec4f {
    let at = rows + min(j, params.source_dim - 1u) * params.source_strides.z;
    return select(vec4f(), source_elements(at) * params.scale, j < params.source_dim);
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
    let block = block_of(thread);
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
