// Makes the part of a query record that quantized keys need. The kernel has a block of BLOCK_THREADS threads for each
// record, leaves their queries in `work`, one after the other, and supplies `set_query_item`.

fn query_slice(thread: u32, slice: u32) -> mat4x4f {
    if slice >= DIM / 4u {
        return mat4x4f();
    }
    let at = thread / BLOCK_THREADS * DIM + 4u * slice;
    return mat4x4(work(at), work(at + 1u), work(at + 2u), work(at + 3u));
}

// A NaN may be lost here. It still reaches every score, through the page's mean or the basis.
fn write_digits(workgroup: Workgroup, thread: u32, query: u32, stage: u32) {
    var largest = vec4f();
    for (var slice = thread % 16u; slice < QUERY_SLICES; slice += 16u) {
        largest = max(largest, largest_term(query_slice(thread, slice)));
    }
    let step = step_for(max_of_16(workgroup, thread, largest));
    var sum = vec4f();
    for (var slice = thread % 16u; slice < QUERY_SLICES && thread % BLOCK_THREADS < 16u; slice += 16u) {
        let terms = query_slice(thread, slice);
        let digits = to_digits(mat4x4(terms[0] / step, terms[1] / step, terms[2] / step, terms[3] / step));
        set_query_item(query, query_digits_at(stage, slice), digits.high);
        set_query_item(query, query_digits_at(stage, slice) + 1u, digits.low);
        sum += sum_of(digits);
    }
    sum = sum_of_16(workgroup, thread, sum);
    if thread % BLOCK_THREADS == 0u {
        set_query_item(query, query_step_at(stage), bitcast<vec4u>(step));
        set_query_item(query, query_step_at(stage) + 1u, bitcast<vec4u>(sum));
    }
}

fn rotate_and_digitise(workgroup: Workgroup, thread: u32, query: u32) {
    for (var stage = 0u; stage < QUERY_STAGES; stage++) {
        rotate(thread, THREADS / BLOCK_THREADS, stage);
        for (var j = thread % BLOCK_THREADS; j < DIM && stage == 0u; j += BLOCK_THREADS) {
            set_query_item(query, rotated_query_at(j), bitcast<vec4u>(work(thread / BLOCK_THREADS * DIM + j)));
        }
        write_digits(workgroup, thread, query, stage);
    }
}
