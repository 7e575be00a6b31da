// Sets rows to the mean of some tokens. A workgroup takes one row of one head. A thread first marks which of its 32
// tokens belong to the row, and then sums quads over all those that are marked.

// `params.mode`: the tokens whose own row it is, the one drawn from its stretch, or those that are nearest to it.
const OWN = 0u;
const SEED = 1u;
const NEAREST = 2u;

const THREADS = 128u;

var<workgroup> members: array<u32, THREADS>;
// (bid, token)
var<workgroup> best_bids: array<vec2f, THREADS>;

fn drawn_token(thread: u32, head: u32, stretch: vec2u) -> u32 {
    var best = vec2(-1.0, 0.0);
    for (var token = max(32u * thread, stretch.x); token < min(32u * thread + 32u, stretch.y); token++) {
        let bid = bitcast<f32>(table_word(params.by_token, token)) * workspace[match_index(head, token)].y;
        best = select(best, vec2(bid, f32(token)), bid > best.x);
    }
    best_bids[thread] = best;
    workgroupBarrier();
    best = best_bids[0];
    for (var i = 1u; i < THREADS; i++) {
        best = select(best, best_bids[i], best_bids[i].x > best.x);
    }
    return u32(best.y);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = workgroup.x;
    let row = params.first + workgroup.y;
    let tokens = params.page_count * PAGE_TOKENS;
    var marks = 0u;
    if params.mode == SEED {
        let token = drawn_token(thread, head, tokens * (workgroup.y + vec2(0u, 1u)) / (params.end - params.first));
        marks = u32(token / 32u == thread) << (token % 32u);
    } else if 32u * thread < tokens {
        for (var i = 0u; i < 32u; i++) {
            let token = 32u * thread + i;
            if params.mode == OWN {
                marks |= u32(table_word(params.by_token, token) == row) << i;
            } else {
                marks |= u32(workspace[match_index(head, token)].z == f32(row)) << i;
            }
        }
    }
    members[thread] = marks;
    workgroupBarrier();

    for (var quad = thread; quad < params.dim / 4u; quad += THREADS) {
        var sum = vec4f();
        var count = 0u;
        for (var word = 0u; word < tokens / 32u; word++) {
            for (var rest = members[word]; rest != 0u; rest &= rest - 1u) {
                sum += workspace[quad_index(head, 32u * word + firstTrailingBit(rest), quad)];
                count++;
            }
        }
        if count > 0u || params.mode == OWN {
            basis[basis_index(head, row, quad)] = pack_four(BF16, sum / f32(max(count, 1u))).xy;
        }
    }
}
