//! The commands in the docs. Those of Compose and Helm are run by `live::compose` and
//! `operator::helm`. Those that build, test or measure the project are not run here.

mod kubernetes;
mod lab;
mod machine;
mod running;

use crate::support::reader::shell_blocks;
use crate::support::tools::project_file;
use crate::support::{berth, run};

#[test]
fn every_command_in_the_docs_has_flags_that_exist() {
    let pages = project_file("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let script: String =
        pages.chain([project_file("README.md")]).flat_map(|page| shell_blocks(&page)).collect();
    let commands = script.split(['\n', '|', ';']).filter_map(|step| {
        let words = step.split_whitespace().skip_while(|word| word.contains('='));
        let words: Vec<&str> = words
            .take_while(|word| *word != "--" && !word.starts_with(['#', '<', '>', '&', '\'']))
            .collect();
        (words.first() == Some(&"berth")).then_some(words)
    });
    let commands: Vec<_> = commands.collect();
    assert!(commands.len() > 50);
    for words in commands {
        let output = run(berth().args(&words[1..]).arg("--help"), "");
        assert!(
            !output.stderr.contains("unexpected argument")
                && !output.stderr.contains("unrecognized"),
            "{words:?}: {output:?}"
        );
    }
}
