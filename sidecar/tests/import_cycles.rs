//! No two top-level modules of a workspace crate import each other, directly or through other modules.
//!
//! The check reads the `crate::` and `super::` paths in the source text, outside comments and test modules.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type ImportGraph = BTreeMap<String, BTreeSet<String>>;

fn split_identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric() && character != '_')
        .filter(|word| !word.is_empty())
}

/// Returns the first segment of `path`, or of each path in it if it is a `{...}` group.
fn parse_first_segments(path: &str) -> Vec<&str> {
    let mut segments = Vec::new();
    let mut depth = 0;
    for (index, character) in path.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        if index == 0 || (depth == 1 && character == ',' && !path[index + 1..].trim_start().starts_with('}'))
        {
            segments.extend(split_identifiers(&path[index..]).next());
        }
        if depth == 0 {
            break;
        }
    }
    segments
}

/// Adds the root-level names that the file or directory `path` refers to. `depth` is its module's depth.
fn collect_root_names(path: &Path, depth: usize, names: &mut BTreeSet<String>) {
    if path.file_stem().unwrap().to_string_lossy().ends_with("tests") {
        return;
    }
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap().flatten() {
            collect_root_names(
                &entry.path(),
                depth + usize::from(entry.file_name() != "mod.rs"),
                names,
            );
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let source = fs::read_to_string(path).unwrap();
        let lines = source.lines().take_while(|line| *line != "mod tests {");
        let code: String = lines
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect();
        for prefix in ["crate::".to_owned(), "super::".repeat(depth)] {
            let segments = code.split(&prefix).skip(1).flat_map(parse_first_segments);
            names.extend(segments.map(str::to_owned));
        }
    }
}

/// Returns the modules of `source_directory` that are part of an import cycle, with their imports.
fn find_import_cycles(source_directory: &Path) -> ImportGraph {
    let root_source = fs::read_to_string(source_directory.join("lib.rs")).unwrap();
    let mut modules_by_reexport = BTreeMap::new();
    for statement in root_source.split("pub use ").skip(1) {
        let mut words = split_identifiers(statement.split(';').next().unwrap())
            .filter(|word| !["crate", "self"].contains(word));
        let module = words.next().unwrap();
        modules_by_reexport.extend(words.map(|name| (name, module)));
    }
    let mut graph = ImportGraph::new();
    for entry in fs::read_dir(source_directory).unwrap().flatten() {
        let module = entry.path().file_stem().unwrap().to_string_lossy().into_owned();
        let mut names = BTreeSet::new();
        collect_root_names(&entry.path(), 1, &mut names);
        let imports = names
            .iter()
            .map(|name| modules_by_reexport.get(name.as_str()).copied().unwrap_or(name));
        graph
            .entry(module.clone())
            .or_default()
            .extend(imports.filter(|import| *import != module).map(str::to_owned));
    }
    // A module that imports no remaining module, or that none imports, is in no cycle.
    for _ in 0..graph.len() {
        let previous = graph.clone();
        graph.retain(|module, imports| {
            imports.retain(|import| previous.contains_key(import));
            !imports.is_empty() && previous.values().any(|imports| imports.contains(module))
        });
    }
    graph
}

#[test]
fn workspace_crates_have_no_import_cycles() {
    let workspace_directory = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut cycles_by_crate = BTreeMap::new();
    for entry in fs::read_dir(workspace_directory).unwrap().flatten() {
        if entry.path().join("src/lib.rs").exists() {
            cycles_by_crate.insert(entry.file_name(), find_import_cycles(&entry.path().join("src")));
        }
    }
    assert!(
        cycles_by_crate.len() >= 7,
        "expected every crate: {cycles_by_crate:?}"
    );
    cycles_by_crate.retain(|_, cycles| !cycles.is_empty());
    assert!(cycles_by_crate.is_empty(), "import cycles: {cycles_by_crate:#?}");
}

#[test]
fn cycle_through_group_reexport_and_super_is_detected() {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("pool")).unwrap();
    let files = [
        ("lib.rs", "pub use self::broker::Broker;"),
        ("broker.rs", "use crate::{error::{Error, Kind}, pool::Pool};"),
        ("pool/state.rs", "use super::super::queue::Queue;"),
        ("queue.rs", "use crate::Broker;"),
        ("error.rs", "// crate::broker"),
        ("client.rs", "use crate::broker::Broker;"),
    ];
    for (name, source) in files {
        fs::write(directory.path().join(name), source).unwrap();
    }

    let modules: Vec<String> = find_import_cycles(directory.path()).into_keys().collect();

    assert_eq!(modules, ["broker", "pool", "queue"]);
}
