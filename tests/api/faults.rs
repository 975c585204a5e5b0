//! Keeps docs/faults.md true.

use std::{fs, path::Path};

#[test]
fn every_test_that_the_table_of_faults_names_exists() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let page = fs::read_to_string(docs.join("faults.md")).unwrap();
    let link = regex::Regex::new(r"\[(\w+)\]\((\S+?\.rs)\)").unwrap();
    let rows: Vec<_> = page.lines().filter(|line| line.starts_with("| ")).skip(1).collect();
    assert!(rows.len() >= 21);
    for row in rows {
        assert!(link.is_match(row), "{row}");
        for (_, [test, file]) in link.captures_iter(row).map(|found| found.extract()) {
            let source = fs::read_to_string(docs.join(file)).unwrap();
            assert!(source.contains(&format!("fn {test}(")), "{file} has no {test}");
        }
    }
}
