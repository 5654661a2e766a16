//! What must hold of each parser for any input: it does not panic, and what it accepts is sound.
//! The tests run these on every file in `inputs/`.

use berth_manifest::plugin_answer::Answer;
use berth_manifest::{Input, Intake, ReadOptions};
use berth_model::cards::WHOLE_MILLI;
use berth_model::limits;
use berth_model::quantity::Quantity;
use berth_slurm_syntax::flags::Flags;
use berth_slurm_syntax::formats::Format;
use berth_slurm_syntax::{dates, directives, host_list, ids, patterns, requests, sizes, times};
use serde_json::{Value, json};

pub type Check = fn(&[u8]);

pub const ALL: [(&str, Check); 9] = [
    ("quantity", quantity),
    ("duration", duration),
    ("file", file),
    ("conventions", conventions),
    ("plugin-answer", plugin_answer),
    ("slurm-script", slurm_script),
    ("slurm-value", slurm_value),
    ("slurm-hosts", slurm_hosts),
    ("slurm-format", slurm_format),
];

fn quantity(input: &[u8]) {
    let Ok(read) = String::from_utf8_lossy(input).parse::<Quantity>() else { return };
    assert!(read.micros() >= 0 && read.millis() * 1000 >= read.micros());
    let again = format!("{}m", read.millis()).parse().map(Quantity::millis).unwrap();
    // Digits past the twentieth round up.
    let rounding = read.millis() / 10_i128.pow(20) * 10;
    assert!((0..=rounding).contains(&(again - read.millis())));
}

fn duration(input: &[u8]) {
    let Ok(span) = berth_manifest::parse_duration(&String::from_utf8_lossy(input)) else {
        return;
    };
    assert!(span <= limits::DURATION);
    let millis = span.as_millis();
    assert_eq!(berth_manifest::parse_duration(&format!("{millis}ms")), Ok(span));
}

fn admit(intake: &mut Intake, json: &str) {
    let object = match intake.admit(json.as_bytes()) {
        Ok(object) => object,
        Err(refusal) => return assert!(!refusal.error.cause.is_empty()),
    };
    for (pod, _) in object.iter().filter_map(|object| object.pod()) {
        assert!(pod.shape.cards.len() <= 1 << 20);
        assert!(
            pod.shape.cards.iter().all(|request| request.share.on(40_000).milli <= WHOLE_MILLI)
        );
        assert!(pod.shape.charge_on("", 40_000).iter().all(|(_, amount)| amount >= 0));
    }
}

/// Detects whether a file is CSV, YAML, JSON or one of Slurm's, and then parses and admits its objects.
fn file(bytes: &[u8]) {
    let mut input = Input::default();
    let mut intake = Intake::default();
    if berth_manifest::read("file", bytes, ReadOptions { replay: true, import: true }, &mut input)
        .is_err()
    {
        return;
    }
    let _ = berth_manifest::import_slurm(&mut input, false);
    for document in &input.documents {
        assert!(!document.json.contains('\n'));
        admit(&mut intake, &document.json);
    }
}

/// Each line is `label`, `annotation` or `limit`, and then `KEY=VALUE`.
fn conventions(input: &[u8]) {
    let mut metadata = json!({"name": "p"});
    let mut limits = json!({});
    for line in String::from_utf8_lossy(input).lines() {
        let Some((place, Some((key, value)))) =
            line.split_once(' ').map(|(place, rest)| (place, rest.split_once('=')))
        else {
            continue;
        };
        match place {
            "label" => metadata["labels"][key] = value.into(),
            "annotation" => metadata["annotations"][key] = value.into(),
            _ => limits[key] = value.into(),
        }
    }
    let spec = json!({"containers": [{"name": "main", "resources": {"limits": limits}}]});
    let template = json!({"metadata": metadata, "spec": spec});
    let job = json!({"parallelism": 2, "template": template});
    for (version, kind, spec) in [("v1", "Pod", spec), ("batch/v1", "Job", job)] {
        let object =
            json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec});
        admit(&mut Intake::default(), &object.to_string());
    }
}

fn plugin_answer(input: &[u8]) {
    let Ok(value) = serde_json::from_slice::<Value>(input) else { return };
    let answer = || Answer::of(value.clone());
    if let Ok(found) = answer().and_then(|answer| answer.capacities(&["a".into(), "b".into()])) {
        assert!(
            u128::from(found.total) <= found.nodes.values().map(|fit| u128::from(fit.copies)).sum()
        );
        assert!(
            found
                .nodes
                .values()
                .flat_map(|fit| [fit.usage, fit.rate, fit.weight])
                .all(|number| number >= 0.0)
        );
    }
    assert!(
        answer().and_then(|answer| answer.allocations(2)).ok().is_none_or(|each| each.len() == 2)
    );
    let infos = answer().and_then(Answer::info_by_node).unwrap_or_default().into_values();
    for info in infos.chain(answer().and_then(Answer::info)) {
        assert!(!info.differences.iter().any(|line| line.contains('\0')));
    }
    let numbers = Answer::list(value)
        .unwrap_or_default()
        .into_iter()
        .filter_map(|mut answer| answer.number().ok());
    assert!(numbers.into_iter().all(f64::is_finite));
}

fn slurm_script(script: &[u8]) {
    if directives::check_script(script).is_ok() {
        assert!(!directives::interpreter(script).is_empty());
    }
    let flags = Flags::new(&["time/t= hold/H exclusive? mem= mem-per-cpu="], &["uid="]);
    for directive in directives::read(script).unwrap_or_default().read {
        assert!(directive.words.iter().all(|word| !word.contains('\n')));
        let parsed = flags.parse(&directive.words, false).unwrap_or_default();
        assert!(!parsed.has("uid") && parsed.operands.len() <= directive.words.len());
    }
}

/// The value of any flag.
fn slurm_value(input: &[u8]) {
    let text = &*String::from_utf8_lossy(input);
    if let Ok(seconds) = times::parse_span(text) {
        assert_eq!(times::parse_span(&times::short(seconds)), Ok(seconds));
    }
    if let Ok(mib) = sizes::parse_mib(text) {
        assert_eq!(sizes::parse_mib(&sizes::format_mib(mib)), Ok(mib));
    }
    for id in ids::parse_list(text).unwrap_or_default() {
        assert_eq!(id.to_string().parse(), Ok(id));
    }
    if let Ok(array) = requests::parse_array(text) {
        assert!((1..=limits::ARRAY_TASKS).contains(&array.indexes.iter().count()));
    }
    assert!(
        requests::parse_constraint(text)
            .unwrap_or_default()
            .iter()
            .flatten()
            .all(|name| !name.is_empty())
    );
    assert!(requests::parse_warning(text).iter().all(|warning| (1..32).contains(&warning.signal)));
    let _ = (requests::parse_gres(text), requests::parse_dependencies(text));
    let _ = dates::parse(text, &Default::default(), dates::Day::Next);
}

fn slurm_hosts(input: &[u8]) {
    let Ok(hosts) = host_list::expand(&String::from_utf8_lossy(input)) else { return };
    assert!(hosts.len() <= host_list::HOSTS_MAX);
    assert_eq!(host_list::expand(&host_list::compress(&hosts)), Ok(hosts));
}

/// That of a table, or of a file's name.
fn slurm_format(input: &[u8]) {
    let text = &*String::from_utf8_lossy(input);
    let formats = [Format::parse(text), Format::parse_long(text), Format::parse_fields(text)];
    for column in formats.into_iter().flatten().flat_map(|format| format.columns) {
        let mut line = String::new();
        column.write(&mut line, "välue", Some('+'));
        assert_eq!(line.chars().count(), column.width.unwrap_or(5) + column.suffix.chars().count());
    }
    assert!(patterns::expand(text, Default::default()).len() <= 11 * text.len());
}
