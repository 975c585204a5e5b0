//! The files that hold definitions.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use crate::{
    cli::failure::{Context, Failure, Result},
    declaration::{Definition, read_documents},
};

const STDIN: &str = "-";
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

#[derive(Default)]
pub struct Contents {
    pub definitions: Vec<Definition>,
    /// The files and directories that say nothing, not even that there is nothing.
    pub silent: Vec<String>,
}

/// Reads files, standard input for `-`, and what lies below directories.
pub fn read(paths: &[PathBuf]) -> Result<Contents> {
    let mut contents = Contents::default();
    for path in paths {
        let files = if path != STDIN && path.is_dir() { below(path)? } else { vec![path.clone()] };
        contents.silent.extend(files.is_empty().then(|| name(path)));
        for file in files {
            let name = name(&file);
            let invalid = |fault| Failure::Invalid(format!("{name}: {fault}"));
            let Some(mut definitions) = read_documents(&bytes(&file)?).map_err(invalid)? else {
                contents.silent.push(name);
                continue;
            };
            definitions.iter_mut().for_each(|definition| definition.declare_in(&name));
            contents.definitions.extend(definitions);
        }
    }
    Ok(contents)
}

/// All of a file, or of standard input for `-`.
pub fn bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = match path == STDIN {
        true => io::stdin().read_to_end(&mut bytes),
        false => fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.context(format_args!("read {}", name(path))).map(|_| bytes)
}

pub fn name(path: &Path) -> String {
    if path == STDIN { "standard input".into() } else { path.display().to_string() }
}

/// Hidden entries are left out: Git's, editors', and the second copy in a Kubernetes volume.
fn below(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = entries.context(format_args!("read {}", directory.display()))?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(|entry| entry.file_name());
    let mut files = Vec::new();
    for path in entries.iter().map(|entry| entry.path()) {
        let extension = path.extension().unwrap_or_default();
        if path.is_dir() {
            files.extend(below(&path)?);
        } else if EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) {
            files.push(path);
        }
    }
    Ok(files)
}
