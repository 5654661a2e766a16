//! The binary's help, which needs no cluster.

use std::process::Command;

/// These two take no arguments worth an example.
const WITHOUT_EXAMPLES: [&str; 2] = ["help", "logout"];

fn berth(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_berth")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The first word of each entry under "Commands:". A wrapped line is indented further.
fn commands(help: &str) -> Vec<&str> {
    help.lines()
        .skip_while(|line| *line != "Commands:")
        .take_while(|line| *line != "Options:")
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !name.is_empty())
        .collect()
}

#[test]
fn every_command_has_help_with_an_example_of_itself() {
    let help = berth(&["--help"]);
    let commands = commands(&help);
    assert!(commands.contains(&"up") && commands.contains(&"completions"), "{help}");
    for command in commands.into_iter().filter(|command| !WITHOUT_EXAMPLES.contains(command)) {
        let help = berth(&[command, "--help"]);
        let examples = help.split_once("Examples:").map_or("", |(_, examples)| examples);
        assert!(examples.contains(&format!("berth {command}")), "{help}");
    }
}
