// Writes each token's row into its cold page, and its residual, turned by RoPE again, into an exact one. Threads are
// placed as in unturn.wgsl.

const TEAMS = 4u;

fn row_of(head: u32, token: u32) -> u32 {
    return u32(workspace[match_index(head, token)].z);
}

fn write_pair(head: u32, token: u32, pair: u32, unturned: vec2f, is_bad: bool) {
    let at = pair_indices(F32, head, token, pair);
    let turned = select(bitcast<vec2u>(turn(unturned, direction_of(token, pair))), vec2(NAN_WORD), is_bad);
    residuals[at.x] = turned.x;
    residuals[at.y] = turned.y;
}

@compute @workgroup_size(TEAMS * PAGE_TOKENS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = workgroup.x;
    let page = params.first + workgroup.y;
    let token = page * PAGE_TOKENS + thread % PAGE_TOKENS;
    let row = row_of(head, token);
    let is_bad = is_bad_key(head, token);
    for (var quad = thread / PAGE_TOKENS; quad < params.dim / 4u; quad += TEAMS) {
        let residual = workspace[quad_index(head, token, quad)] - basis_quad(head, row, quad);
        write_pair(head, token, 2u * quad, residual.xy, is_bad);
        write_pair(head, token, 2u * quad + 1u, residual.zw, is_bad);
    }
    if thread < PAGE_TOKENS / 4u {
        let first = page * PAGE_TOKENS + 4u * thread;
        let rows = vec4(row_of(head, first), row_of(head, first + 1u), row_of(head, first + 2u), row_of(head, first + 3u));
        cold_pages[tables[params.pages + page].y + head * params.head_words + thread] = pack4xU8(rows);
    }
}
