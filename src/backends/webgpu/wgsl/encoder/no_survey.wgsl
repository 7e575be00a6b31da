// In the place of key_survey.wgsl, for values.

fn survey_keys(thread: u32, job: Job) {}
