// Takes the gradients of g and beta back through the activations of activations.wgsl, in place. A workgroup takes one
// head, and sums the gradients of its gate's parameters in a fixed order.

@group(0) @binding(6) var<storage, read_write> d_g: array<f32>;
@group(0) @binding(7) var<storage, read_write> d_beta: array<f32>;
@group(0) @binding(8) var<storage, read_write> d_a_log: array<f32>;
@group(0) @binding(9) var<storage, read_write> d_dt_bias: array<f32>;

// Each thread's share of the last two.
var<workgroup> shares: array<vec2f, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = workgroup.x;
    let factor = gate_factor(head);
    var share = vec2f();
    for (var token = thread; token < params.tokens; token += THREADS) {
        let at = token * params.heads + head;
        if params.beta_limit != 0.0 {
            let strength = element_of(BETA, token, head);
            d_beta[at] *= params.beta_limit * sigmoid(strength) * sigmoid(-strength);
        }
        if is_given(A_LOG) {
            let input = gate_input(token, head);
            let gradients = d_g[at] * factor * vec2(softplus(input), sigmoid(input));
            d_g[at] = gradients.y;
            share += gradients;
        }
    }
    shares[thread] = share;
    workgroupBarrier();
    if thread > 0u || !is_given(A_LOG) {
        return;
    }

    var sums = vec2f();
    for (var other = 0u; other < THREADS; other++) {
        sums += shares[other];
    }
    d_a_log[head] = sums.x;
    if is_given(DT_BIAS) {
        d_dt_bias[head] = sums.y;
    }
}
