//! The fuzzer's seed inputs, and each input that has made a parser fail.

#[path = "../../../../fuzz/parsers.rs"]
mod parsers;

use crate::support::tools::project_file;

#[test]
fn every_kept_input_passes_its_parsers_checks() {
    for (name, check) in parsers::ALL {
        for file in project_file("fuzz/inputs").join(name).read_dir().unwrap() {
            let path = file.unwrap().path();
            println!("{}", path.display());
            check(&std::fs::read(path).unwrap());
        }
    }
}
