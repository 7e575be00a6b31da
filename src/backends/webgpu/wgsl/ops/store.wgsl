// Copies tokens into an exact page. A workgroup takes one head of one job, and a thread one word at a time.

const THREADS = 128u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = workgroup.x;
    let job = read_job(workgroup.y);
    let n = elements_per_word(DTYPE);
    for (var i = thread * n; i < job.tokens * DIM; i += THREADS * n) {
        let token = i / DIM;
        let j = i % DIM;
        let x = source_element(job, head, token, j);
        var word = bitcast<u32>(x);
        if DTYPE != F32 {
            word = pack_pair(DTYPE, vec2(x, source_element(job, head, token, j + 1u)));
        }
        set_page_word(job.page_slab, job.page + exact_place(head, job.slot + token, j) / n, word);
    }
    report_fault();
}
