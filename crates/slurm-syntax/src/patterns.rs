//! The names of output files, such as `logs/%x-%A_%3a.out`.

/// What `%a` is outside an array.
pub const NO_INDEX: u32 = 4_294_967_294;
const PADDING_MAX: usize = 10;

/// A value that is `None` leaves its `%` and letter as they are.
#[derive(Clone, Copy, Default)]
pub struct Values<'a> {
    pub job: i64,
    /// The array's number, and the index.
    pub array: Option<(i64, u32)>,
    pub name: &'a str,
    pub user: &'a str,
    /// `None` for the batch script.
    pub step: Option<u32>,
    pub node: Option<&'a str>,
    pub node_index: u32,
    pub task: u32,
}

pub fn expand(pattern: &str, values: Values) -> String {
    // As in Slurm, a backslash anywhere turns every % off.
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let mut done = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        let from_letter = after.trim_start_matches(|c: char| c.is_ascii_digit());
        let width = &after[..after.len() - from_letter.len()];
        let width = if width.is_empty() {
            0
        } else {
            width.parse().unwrap_or(PADDING_MAX).min(PADDING_MAX)
        };
        let padded = |number: i64| Some(format!("{number:0width$}"));
        let value = match (from_letter.chars().next(), values.step) {
            (Some('%'), _) => Some("%".to_owned()),
            (Some('j'), _) | (Some('J'), None) => padded(values.job),
            (Some('J'), Some(step)) => padded(values.job).map(|job| format!("{job}.{step}")),
            (Some('A'), _) => padded(values.array.map_or(values.job, |(array, _)| array)),
            (Some('a'), _) => padded(values.array.map_or(NO_INDEX, |(_, index)| index).into()),
            (Some('s'), Some(step)) => padded(step.into()),
            (Some('s'), None) => Some("batch".to_owned()),
            (Some('n'), _) => padded(values.node_index.into()),
            (Some('t'), _) => padded(values.task.into()),
            (Some('N'), _) => values.node.map(str::to_owned),
            (Some('x'), _) => Some(values.name.to_owned()),
            (Some('u'), _) => Some(values.user.to_owned()),
            _ => None,
        };
        done += before;
        done += value.as_deref().unwrap_or("%");
        rest = if value.is_some() { &from_letter[1..] } else { after };
    }
    done + rest
}

/// Whether tasks or nodes get files of their own.
pub fn differs_by_task(pattern: &str) -> bool {
    let other = Values { node: Some("other"), node_index: 1, task: 1, ..Values::default() };
    expand(pattern, Values::default()) != expand(pattern, other)
}
