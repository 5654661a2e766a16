//! What names a job, some tasks of an array, or a step: `7`, `7_3`, `7_[1-5]`, `7.0`, `7.batch`.

use berth_model::indexes::Indexes;

use crate::{digits, entries};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepId {
    Batch,
    Number(u32),
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobId {
    pub number: i64,
    pub tasks: Option<Indexes>,
    pub step: Option<StepId>,
}

impl std::str::FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (job, step) = match text.split_once('.') {
                Some((job, "batch")) => (job, Some(StepId::Batch)),
                Some((job, step)) => (job, Some(StepId::Number(digits(step)?))),
                None => (text, None),
            };
            let (number, tasks) = match job.split_once('_') {
                Some((number, "*")) => (number, None),
                Some((number, tasks)) => {
                    let tasks = tasks
                        .strip_prefix('[')
                        .map_or(Some(tasks), |inside| inside.strip_suffix(']'))?;
                    (number, Some(tasks.split('%').next()?.parse().ok()?))
                }
                None => (job, None),
            };
            Some(Self { number: digits(number)?, tasks, step })
        };
        parse().ok_or_else(|| format!("Invalid job id {text:.80}"))
    }
}

impl std::fmt::Display for JobId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.number)?;
        match &self.tasks {
            Some(tasks) if tasks.count() == 1 => write!(f, "_{tasks}")?,
            Some(tasks) => write!(f, "_[{tasks}]")?,
            None => {}
        }
        match self.step {
            Some(StepId::Batch) => write!(f, ".batch"),
            Some(StepId::Number(step)) => write!(f, ".{step}"),
            None => Ok(()),
        }
    }
}

/// With commas or spaces between them.
pub fn parse_list(text: &str) -> Result<Vec<JobId>, String> {
    entries(text).map(str::parse).collect()
}
