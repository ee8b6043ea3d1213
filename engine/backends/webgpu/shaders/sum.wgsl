// The sum of a value over the workgroup, for every thread.
var<workgroup> terms: array<f32, THREADS + 16>;

fn workgroup_sum(thread: u32, value: f32) -> f32 {
    var sum = 0.0;
% if subgroups
    let lanes = subgroupAdd(1u);
    let own = subgroupAdd(value);
    if (thread % lanes == 0) { terms[thread / lanes] = own; }
    workgroupBarrier();
    for (var index = thread % lanes; index < THREADS / lanes; index += lanes) { sum += terms[index]; }
    workgroupBarrier();
    return subgroupAdd(sum);
% else
    terms[thread] = value;
    workgroupBarrier();
    if (thread < 16) {
        terms[THREADS + thread] = 0.0{% for part in range(threads // 16) %} + terms[{{ 16 * part }} + thread]{% endfor %};
    }
    workgroupBarrier();
  % for part in range(16)
    sum += terms[THREADS + {{ part }}];
  % endfor
    return sum;
% endif
}
