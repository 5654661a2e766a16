//! Checks the project's files against the docs.

mod crates;
mod modules;
mod names;
mod source;

use std::fs::read_to_string;
use std::path::PathBuf;

use crate::support::tools::project_file;

fn files_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    project_file(folder).read_dir().unwrap().map(|entry| entry.unwrap().path())
}

#[test]
fn every_link_in_the_docs_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        words.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "").replace(' ', "-")
    };
    let pages = files_in("docs")
        .chain(files_in(""))
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    for page in pages {
        let text = read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(
                target.exists() && (heading.is_empty() || has_heading()),
                "{}: {link}",
                page.display()
            );
        }
    }
}
