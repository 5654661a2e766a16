//! The values of the flags that ask for something: `--array`, `--dependency`, `--gres`, `--constraint`
//! and `--signal`.

use berth_model::gates::Condition;
use berth_model::indexes::Indexes;
use berth_model::limits;
use serde::{Deserialize, Serialize};

use crate::digits;
use crate::ids::JobId;
use crate::names::parse_signal;

const DEFAULT_LEAD_SECONDS: u32 = 60;
const ALTERNATIVES_MAX: usize = 100;

#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub indexes: Indexes,
    pub throttle: Option<u32>,
}

/// `0-9,20-40:5%2`
pub fn parse_array(text: &str) -> Result<Array, String> {
    let text = text.trim_start_matches('[').replace(']', "");
    let (indexes, throttle) = match text.split_once('%') {
        Some((indexes, most)) => {
            let most = digits::<u16>(most).ok_or("after the %, write how many may run at once")?;
            (indexes, Some(most.into()).filter(|most| *most > 0))
        }
        None => (&*text, None),
    };
    let indexes: Indexes = indexes.parse()?;
    if indexes.count() as usize > limits::ARRAY_TASKS {
        return Err(format!("it has more than {} tasks", limits::ARRAY_TASKS));
    }
    Ok(Array { indexes, throttle })
}

#[derive(Clone, Debug, PartialEq)]
pub enum Dependency {
    On(Condition, JobId),
    /// Each task waits for the success of the task with its index in that array.
    Corresponding(JobId),
    /// It waits for every earlier job of its name and user.
    Singleton,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dependencies {
    pub all: Vec<Dependency>,
    pub needs_any: bool,
}

/// `afterok:7:8,singleton`, or with `?` for any one.
pub fn parse_dependencies(text: &str) -> Result<Dependencies, String> {
    let needs_any = text.contains('?');
    if needs_any && text.contains(',') {
        return Err("it has both , and ?".to_owned());
    }
    let mut all = Vec::new();
    let mut kind = "afterany";
    for part in text.split([',', '?']).filter(|part| !part.is_empty()) {
        if part.eq_ignore_ascii_case("singleton") {
            all.push(Dependency::Singleton);
            continue;
        }
        // Ids alone are of the kind before them.
        let ids = match part
            .split_once(':')
            .filter(|_| !part.starts_with(|c: char| c.is_ascii_digit()))
        {
            Some((named, ids)) => {
                kind = named;
                ids
            }
            None => part,
        };
        for id in ids.split(':') {
            if id.contains('+') {
                return Err("Berth does not support a delay, as in after:ID+MINUTES".to_owned());
            }
            let id: JobId = id.parse()?;
            all.push(match &*kind.to_ascii_lowercase() {
                _ if id.step.is_some() => return Err(format!("{id} is a step, not a job")),
                "after" => Dependency::On(Condition::Start, id),
                "afterany" => Dependency::On(Condition::End, id),
                "afterok" => Dependency::On(Condition::Success, id),
                "afternotok" => Dependency::On(Condition::Failure, id),
                "aftercorr" => Dependency::Corresponding(id),
                _ => return Err(format!("Berth does not support the kind {kind:.40?}")),
            });
        }
    }
    Ok(Dependencies { all, needs_any })
}

/// A number of cards, in thousandths, and perhaps their model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpus {
    pub model: Option<String>,
    pub milli: u64,
}

/// `[TYPE:]COUNT`, or only a type for one card. The count may be a fraction.
pub fn parse_gpus(text: &str) -> Result<Gpus, String> {
    let (model, count) = match text.rsplit_once(':') {
        Some((model, count)) => (Some(model), count),
        None if text.contains(|c: char| c.is_ascii_alphabetic()) => (Some(text), "1"),
        None => (None, text),
    };
    let (whole, fraction) = count.split_once('.').unwrap_or((count, "0"));
    let whole = if whole.is_empty() && count.len() > 1 { Some(0) } else { digits::<u32>(whole) };
    let fraction = digits::<u64>(&format!("{fraction:0<3}")).filter(|_| fraction.len() <= 3);
    let milli = whole.zip(fraction).map(|(whole, fraction)| u64::from(whole) * 1000 + fraction);
    let is_word = |model: &str| !model.is_empty() && !model.contains([':', ',']);
    match milli {
        Some(milli) if model.is_none_or(is_word) => {
            Ok(Gpus { model: model.map(str::to_owned), milli })
        }
        _ => Err("write [TYPE:]COUNT, such as 2, a100:1 or 0.5".to_owned()),
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Gres {
    None,
    Cards(Gpus),
    /// Each thousand is one shard.
    Shards(Gpus),
}

/// `gpu[:TYPE][:COUNT]`, or the same for `shard`, or `mps:PERCENT`.
pub fn parse_gres(text: &str) -> Result<Gres, String> {
    if text.contains(',') {
        return Err("Berth supports one resource in it: gpu, shard or mps".to_owned());
    }
    let text = text.trim_start_matches("gres:").trim_start_matches("gres/");
    let (name, rest) = text.split_once(':').unwrap_or((text, "1"));
    match &*name.to_ascii_lowercase() {
        "none" => Ok(Gres::None),
        "gpu" => parse_gpus(rest).map(Gres::Cards),
        "shard" => parse_gpus(rest).map(Gres::Shards),
        "mps" => parse_gpus(rest)
            .map(|percent| Gres::Cards(Gpus { milli: percent.milli / 100, ..percent })),
        _ => Err(format!("Berth supports gpu, shard and mps, and not {name:.40?}")),
    }
}

/// Gives alternatives, each a list of features that a node must have. As in Slurm, `&` and `|` are
/// read from left to right.
pub fn parse_constraint(text: &str) -> Result<Vec<Vec<String>>, String> {
    if text.contains(['*', '[', ']', '(', ')']) {
        return Err("Berth supports no counts, brackets or parentheses in it".to_owned());
    }
    if text.matches(['&', ',', '|']).count() >= ALTERNATIVES_MAX {
        return Err(format!("it has more than {ALTERNATIVES_MAX} features"));
    }
    let operators = std::iter::once("|").chain(text.matches(['&', ',', '|']));
    let mut alternatives: Vec<Vec<String>> = Vec::new();
    for (operator, feature) in operators.zip(text.split(['&', ',', '|']).map(str::trim)) {
        match operator {
            _ if feature.is_empty() => return Err("a feature's name is empty".to_owned()),
            "|" => alternatives.push(vec![feature.to_owned()]),
            _ => {
                for all in &mut alternatives {
                    all.push(feature.to_owned());
                }
            }
        }
    }
    Ok(alternatives)
}

/// The signal that a job gets before its time is up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Warning {
    pub signal: i32,
    pub lead_seconds: u32,
    /// It goes to the script's shell, and not to the steps.
    pub is_for_shell: bool,
}

/// `[B:]SIGNAL[@SECONDS]`
pub fn parse_warning(text: &str) -> Result<Warning, String> {
    let (is_for_shell, text) = match text.split_once(':') {
        Some(("B" | "b", rest)) => (true, rest),
        Some(_) => return Err("of its prefixes, Berth supports only B:".to_owned()),
        None => (false, text),
    };
    let (name, lead_seconds) = match text.split_once('@') {
        Some((name, lead)) => {
            (name, digits::<u16>(lead).ok_or("after the @, write up to 65535 seconds")?.into())
        }
        None => (text, DEFAULT_LEAD_SECONDS),
    };
    Ok(Warning { signal: parse_signal(name)?, lead_seconds, is_for_shell })
}
