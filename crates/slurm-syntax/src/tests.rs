//! Whatever is written in one of Slurm's forms reads back as itself.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::dates::{self, Day};
use crate::flags::Flags;
use crate::formats::Format;
use crate::ids::JobId;
use crate::{directives, host_list, patterns, requests, sizes, times};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_span_reads_back_and_a_limit_is_the_next_whole_minute(seconds in 0_u64..400 * 86_400, shift in 0..20) {
        let seconds = seconds >> shift;
        prop_assert_eq!(times::parse_span(&times::short(seconds)), Ok(seconds));
        prop_assert_eq!(times::parse_span(&times::long(seconds)), Ok(seconds));
        let limit = times::parse_limit(&times::long(seconds)).unwrap().unwrap_or(0);
        prop_assert!(limit.is_multiple_of(60) && (seconds..seconds + 60).contains(&limit));
    }

    #[test]
    fn a_size_reads_back_in_any_case_and_is_rounded_up(count in 0_u64..1 << 19, shift in 0..21) {
        let mib = count << shift;
        prop_assert_eq!(sizes::parse_mib(&sizes::format_mib(mib).to_lowercase()), Ok(mib));
        prop_assert_eq!(sizes::parse_mib(&format!("{}KB", count + 1)), Ok(count / 1024 + 1));
    }

    #[test]
    fn a_host_list_keeps_its_names_and_their_order(hosts in prop::collection::vec("(a|b-|a1x)(0{0,2}[0189]{1,2})?", 0..30)) {
        prop_assert_eq!(host_list::expand(&host_list::compress(&hosts)), Ok(hosts));
    }

    #[test]
    fn a_directives_words_survive_quotes_and_a_comment(words in prop::collection::vec("[ -~é]{0,8}", 0..6), comment in "[ -~]{0,9}") {
        let quoted = words.iter().map(|word| format!(" '{}'", word.replace('\\', r"\\").replace('\'', r"\'")));
        let script = format!("#!/bin/sh\n\n#SBATCH{}#{comment}\ntrue\n#SBATCH -H\n", String::from_iter(quoted));
        let found = directives::read(script.as_bytes()).unwrap();
        prop_assert_eq!((found.read.len(), &found.read[0].words, found.ignored), (1, &words, vec![5]));
    }

    #[test]
    fn every_spelling_of_a_flag_gives_its_value(value in "[ -~]{1,8}", letters in 1_usize..=4) {
        let flags = Flags::new(&["time/t= hold/H"], &["uid="]);
        let long = format!("--{}", &"time"[..letters]);
        let spellings = [vec![format!("-Ht{value}")], vec!["-t".into(), value.clone()], vec![format!("{long}={value}")], vec![long, value.clone()]];
        for words in spellings {
            let parsed = flags.parse(&[words, vec!["run".into(), "--uid".into()]].concat(), true).unwrap();
            prop_assert_eq!((parsed.get("time"), parsed.operands.len()), (Some(&*value), 2));
        }
    }

    #[test]
    fn a_column_is_as_wide_as_its_format_says(value in "(?s).{0,12}", width in 1_usize..10, dot in "\\.?") {
        let formats = [
            Format::parse(&format!("%{dot}{width}j|")),
            Format::parse_long(&format!("Name:{dot}{width}|")),
        ];
        for format in formats {
            let mut line = String::new();
            format.unwrap().columns[0].write(&mut line, &value, None);
            prop_assert!(line.chars().count() == width + 1 && line.ends_with('|') && !line.contains(char::is_control));
        }
        prop_assert_eq!(Format::parse_fields(&format!("State%-{width}")).unwrap().columns[0].width, Some(width));
    }

    #[test]
    fn a_date_and_an_id_read_back(seconds in 0_u32..4_000_000_000, id in r"[1-9][0-9]{0,8}(_[0-9]|_\[1-3,[5-9]\])?(\.[0-9]|\.batch)?") {
        let zone = jiff::tz::TimeZone::fixed(jiff::tz::offset(-5));
        let now = jiff::Timestamp::UNIX_EPOCH.to_zoned(zone.clone());
        prop_assert_eq!(dates::parse(&dates::format(seconds.into(), &zone), &now, Day::Next), Ok(seconds));
        prop_assert_eq!(id.parse::<JobId>().unwrap().to_string(), id);
    }
}

#[test]
fn times_of_day_cards_and_features_mean_what_slurm_says() {
    let now =
        jiff::civil::date(2027, 1, 11).at(13, 0, 0, 0).to_zoned(jiff::tz::TimeZone::UTC).unwrap();
    for (text, expected) in [
        ("noon", "2027-01-12T12:00:00"),
        ("4:30PM", "2027-01-11T16:30:00"),
        ("now+2hours", "2027-01-11T15:00:00"),
        ("now+90", "2027-01-11T13:01:30"),
        ("tomorrow", "2027-01-12T00:00:00"),
        ("02/01/27-09:05", "2027-02-01T09:05:00"),
    ] {
        assert_eq!(
            dates::format(dates::parse(text, &now, Day::Next).unwrap().into(), now.time_zone()),
            expected
        );
    }
    let milli = |text| requests::parse_gpus(text).ok().map(|gpus| gpus.milli);
    assert_eq!(
        ["2", "a100", "a100:.25", "0.0005", "1e3:", ""].map(milli),
        [Some(2000), Some(1000), Some(250), None, None, None]
    );
    assert_eq!(requests::parse_constraint("a|b&c").unwrap(), [["a", "c"], ["b", "c"]]);
    assert_eq!(
        patterns::expand(
            "%A_%3a%%%q",
            patterns::Values { array: Some((7, 5)), ..Default::default() }
        ),
        "7_005%%q"
    );
    assert!(host_list::expand("a[0-999]b[0-999]").is_err());
}
