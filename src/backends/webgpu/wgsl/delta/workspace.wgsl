// The arrays that the kernels of one round hand to each other, in f32 and in one buffer. Vectors are padded with zeros
// to a multiple of 32, and each sequence to whole chunks with tokens that change nothing.

const CHUNK = 64u;

// Where each array begins. Positions and lengths count quads: four floats.
struct Workspace {
    // The tokens that the round has room for.
    slots: u32,
    key_quads: u32,
    value_quads: u32,
    // [key head][slot][key quads], normalised.
    queries: u32,
    keys: u32,
    // [key head][slot]: the factors that normalised q and k.
    norms: u32,
    // [head][slot]: (decay, beta, q . k, 0).
    gates: u32,
    // [head][slot][value quads]. For the backward pass, the scan replaces each v by its error r = v - decay S^T k.
    values: u32,

    // The rest is for the backward pass. S is the state before a token, and H the gradient, through later tokens alone,
    // of the state after it.

    // [head][slot][value quads]: the gradients of the output, times the scale, and of the update beta r.
    d_out: u32,
    d_update: u32,
    // [chunk][head][row][value quads]: S at the start of each chunk, and H at its end.
    states: u32,
    d_states: u32,
    // [3][head][slot][key quads]: S d_out, S d_update and H r.
    products: u32,
    // [chunk][head][key quads]: for each row, the inner product of decay S and H at the chunk's last token.
    ends: u32,
    // [head][slot]: (the gradient of g less that of the next token's, the gradient of beta, 0, 0).
    d_gates: u32,
    unused: u32,
}

fn slot_of(head: u32, token: u32) -> u32 {
    return head * params.workspace.slots + token;
}

fn key_row(start: u32, head: u32, token: u32) -> u32 {
    return start + slot_of(head, token) * params.workspace.key_quads;
}

fn value_row(start: u32, head: u32, token: u32) -> u32 {
    return start + slot_of(head, token) * params.workspace.value_quads;
}

fn product_row(product: u32, head: u32, token: u32) -> u32 {
    return key_row(params.workspace.products, product * params.sizes.heads + head, token);
}

fn state_row(start: u32, chunk: u32, head: u32, row: u32) -> u32 {
    let w = params.workspace;
    return start + ((chunk * params.sizes.heads + head) * 4u * w.key_quads + row) * w.value_quads;
}

fn end_row(chunk: u32, head: u32) -> u32 {
    return params.workspace.ends + (chunk * params.sizes.heads + head) * params.workspace.key_quads;
}
