// Applies the activations of activations.wgsl. The results are row-major.

@group(0) @binding(6) var<storage, read_write> g: array<f32>;
@group(0) @binding(7) var<storage, read_write> beta: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3u, @builtin(num_workgroups) workgroups: vec3u) {
    for (var at = thread.x; at < params.tokens * params.heads; at += workgroups.x * THREADS) {
        let token = at / params.heads;
        let head = at % params.heads;
        let input = gate_input(token, head);
        g[at] = select(input, gate_factor(head) * softplus(input), is_given(A_LOG));
        let strength = element_of(BETA, token, head);
        beta[at] = select(strength, params.beta_limit * sigmoid(strength), params.beta_limit != 0.0);
    }
}
