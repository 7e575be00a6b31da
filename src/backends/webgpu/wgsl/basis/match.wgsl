// Finds each token's nearest row. From row 0, the rows are those that no longer move; from a later one, they are the
// rest. A workgroup takes one head of one page, and a thread one token and four rows at a time.

const TEAMS = 4u;

var<workgroup> team_matches: array<vec2f, TEAMS * PAGE_TOKENS>;

fn nearer(a: vec2f, b: vec2f) -> vec2f {
    return select(a, b, b.y < a.y || (b.y == a.y && b.x < a.x));
}

// By differences: products of the vectors themselves would cancel where keys share a large offset.
fn squared_distance(a: vec4f, b: vec4f) -> f32 {
    return dot(a - b, a - b);
}

@compute @workgroup_size(TEAMS * PAGE_TOKENS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = workgroup.x;
    let token = workgroup.y * PAGE_TOKENS + thread % PAGE_TOKENS;
    var best = vec2(0.0, 3e38);
    for (var first = params.first + 4u * (thread / PAGE_TOKENS); first < params.end; first += 4u * TEAMS) {
        let rows = min(first + vec4(0u, 1u, 2u, 3u), vec4(params.end - 1u));
        var distances = vec4f();
        for (var quad = 0u; quad < params.dim / 4u; quad++) {
            let x = workspace[quad_index(head, token, quad)];
            distances += vec4(squared_distance(x, basis_quad(head, rows.x, quad)),
                              squared_distance(x, basis_quad(head, rows.y, quad)),
                              squared_distance(x, basis_quad(head, rows.z, quad)),
                              squared_distance(x, basis_quad(head, rows.w, quad)));
        }
        for (var i = 0u; i < 4u; i++) {
            best = nearer(best, vec2(f32(rows[i]), distances[i]));
        }
    }
    team_matches[thread] = best;
    workgroupBarrier();
    if thread >= PAGE_TOKENS {
        return;
    }
    for (var team = 1u; team < TEAMS; team++) {
        best = nearer(best, team_matches[team * PAGE_TOKENS + thread]);
    }
    let settled = select(workspace[match_index(head, token)].xy, best, params.first == 0u);
    workspace[match_index(head, token)] = Match(settled, nearer(settled, best));
}
