// What happens to scores before the softmax: the softcap, and what causality and the window hide.
// A mat4x4 holds four tokens as its columns, and a vec4 is four rows.

// Far below LOWEST, where every running maximum starts, so that its weight is zero.
const HIDDEN = 4.0 * LOWEST;

// Through exp2, since `tanh` may overflow. Near zero the quotient loses its digits, and a series takes over.
fn capped(scores: vec4f) -> vec4f {
    let x = scores / params.softcap;
    let decay = exp2(-2.0 * LOG2_E * abs(x));
    let series = x * (1.0 + x * x * (x * x * (2.0 / 15.0) - 1.0 / 3.0));
    return params.softcap * select(sign(x) * (1.0 - decay) / (1.0 + decay), series, abs(x) < vec4(0.1));
}

fn apply_softcap(scores: mat4x4f) -> mat4x4f {
    if params.softcap == 0.0 {
        return scores;
    }
    return mat4x4(capped(scores[0]), capped(scores[1]), capped(scores[2]), capped(scores[3]));
}

fn visible_or_hidden(scores: vec4f, slot: i32, begin: vec4i, end: vec4i) -> vec4f {
    return select(vec4(HIDDEN), scores, (vec4(slot) >= begin) & (vec4(slot) < end));
}

// `queries` are the rows' positions, counted from the page's first token.
fn hide_unseen(scores: mat4x4f, queries: vec4i, slot: i32, tokens: i32) -> mat4x4f {
    let begin = queries - (params.window - 1);
    let end = min(queries + params.reach, vec4(tokens - 1)) + 1;
    if begin.w <= slot && end.x >= slot + 4 {
        return scores;
    }
    return mat4x4(visible_or_hidden(scores[0], slot, begin, end), visible_or_hidden(scores[1], slot + 1, begin, end),
                  visible_or_hidden(scores[2], slot + 2, begin, end), visible_or_hidden(scores[3], slot + 3, begin, end));
}
