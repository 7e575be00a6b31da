// Undoes RoPE. A workgroup takes one head of one page, and a thread one token and every fourth quad.

const TEAMS = 4u;

fn exact_element(index: u32) -> f32 {
    return unpack_element(params.dtype, exact_pages[index / elements_per_word(params.dtype)], index);
}

fn unturned_pair(head: u32, token: u32, pair: u32) -> vec2f {
    let at = pair_indices(params.dtype, head, token, pair);
    return turn(vec2(exact_element(at.x), exact_element(at.y)), direction_of(token, pair) * vec2(1.0, -1.0));
}

@compute @workgroup_size(TEAMS * PAGE_TOKENS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = workgroup.x;
    let token = workgroup.y * PAGE_TOKENS + thread % PAGE_TOKENS;
    let is_bad = is_bad_key(head, token);
    for (var quad = thread / PAGE_TOKENS; quad < params.dim / 4u; quad += TEAMS) {
        let pairs = vec4(unturned_pair(head, token, 2u * quad), unturned_pair(head, token, 2u * quad + 1u));
        workspace[quad_index(head, token, quad)] = select(pairs, vec4f(), is_bad);
    }
}
