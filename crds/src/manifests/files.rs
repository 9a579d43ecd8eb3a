//! Reads the files and directories that `-f` names. This is the only I/O in the crate.
//!
//! As with kubectl, a directory stands for its YAML and JSON files in the order of their names, and its
//! subdirectories are read only on request. Hidden entries are skipped: a mounted ConfigMap has each file twice,
//! and editors keep their lock files beside the original.

use std::path::{Path, PathBuf};
use std::{fs, io};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Which files of a directory are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traversal {
    /// Only those directly in it.
    Shallow,
    /// Also those in its subdirectories. Symbolic links to subdirectories are not followed.
    Recursive,
}

impl Traversal {
    /// Converts the flag `--recursive`.
    pub fn from_flag(is_recursive: bool) -> Self {
        if is_recursive {
            Self::Recursive
        } else {
            Self::Shallow
        }
    }
}

/// The decoded contents of one file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ManifestFile {
    /// The path, for error messages.
    pub name: String,
    /// The contents, without a byte order mark.
    pub text: String,
}

/// A file or directory that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot read {name}: {cause}")]
pub struct ReadError {
    name: String,
    cause: String,
}

impl ReadError {
    fn new(path: &Path, cause: impl ToString) -> Self {
        Self {
            name: path.display().to_string(),
            cause: cause.to_string(),
        }
    }
}

impl ManifestFile {
    /// Reads the file at `path`.
    pub fn read(path: &Path) -> Result<Self, ReadError> {
        let file = fs::File::open(path).map_err(|error| ReadError::new(path, error))?;
        Self::from_reader(path, file)
    }

    /// Reads `reader` to its end. The encoding is UTF-8, or UTF-16 with a byte order mark.
    pub fn from_reader(path: &Path, mut reader: impl io::Read) -> Result<Self, ReadError> {
        let mut bytes = Vec::new();
        reader
            .read_to_end(&mut bytes)
            .map_err(|error| ReadError::new(path, error))?;
        let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            let cause = format!("it is not valid {}; save it as UTF-8", encoding.name());
            return Err(ReadError::new(path, cause));
        }
        Ok(Self {
            name: path.display().to_string(),
            text: text.into_owned(),
        })
    }
}

/// Reads the file at `path`, or the manifests in the directory at `path`.
///
/// # Errors
/// A file cannot be read or decoded, or the directory has no manifest.
pub fn read_path(path: &Path, traversal: Traversal) -> Result<Vec<ManifestFile>, ReadError> {
    if !path.is_dir() {
        return Ok(vec![ManifestFile::read(path)?]);
    }
    let paths = list_manifests(path, traversal)?;
    if paths.is_empty() {
        let advice = match traversal {
            Traversal::Shallow => "; --recursive also reads its subdirectories",
            Traversal::Recursive => "",
        };
        let cause = format!("the directory has no .yaml, .yml or .json file{advice}");
        return Err(ReadError::new(path, cause));
    }
    paths.iter().map(|path| ManifestFile::read(path)).collect()
}

fn list_manifests(directory: &Path, traversal: Traversal) -> Result<Vec<PathBuf>, ReadError> {
    let entries = fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = entries.map_err(|error| ReadError::new(directory, error))?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut paths = Vec::new();
    for path in entries.iter().map(fs::DirEntry::path) {
        if !path.is_dir() {
            let extension = path.extension().unwrap_or_default();
            if EXTENSIONS
                .iter()
                .any(|known| extension.eq_ignore_ascii_case(known))
            {
                paths.push(path);
            }
        } else if traversal == Traversal::Recursive && !path.is_symlink() {
            paths.extend(list_manifests(&path, traversal)?);
        }
    }
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn read_texts(path: &Path, traversal: Traversal) -> Vec<String> {
        let files = read_path(path, traversal).unwrap();
        files.into_iter().map(|file| file.text).collect()
    }

    #[test]
    fn directory_yields_visible_manifests_in_name_order() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        let names = [
            "c.json",
            "a.yaml",
            "B.YML",
            "README.md",
            "a.yaml~",
            ".#a.yaml",
            "b/d.yaml",
            "..data/e.yaml",
        ];
        for name in names {
            fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            fs::write(root.join(name), name).unwrap();
        }
        symlink("..data/e.yaml", root.join("e.yaml")).unwrap();
        symlink(root, root.join("b/cycle")).unwrap();

        assert_eq!(
            read_texts(root, Traversal::Shallow),
            ["B.YML", "a.yaml", "c.json", "..data/e.yaml"]
        );
        assert_eq!(
            read_texts(root, Traversal::Recursive),
            ["B.YML", "a.yaml", "b/d.yaml", "c.json", "..data/e.yaml"]
        );
        assert_eq!(
            read_texts(&root.join("README.md"), Traversal::Shallow),
            ["README.md"]
        );
    }

    #[test]
    fn directory_without_manifests_is_an_error() {
        let directory = tempfile::tempdir().unwrap();
        let error = read_path(directory.path(), Traversal::Shallow).unwrap_err();
        assert!(
            error.to_string().contains("has no .yaml, .yml or .json file"),
            "{error}"
        );
    }

    #[test]
    fn byte_order_mark_selects_encoding_and_malformed_text_is_an_error() {
        let decode = |bytes: &[u8]| ManifestFile::from_reader(Path::new("a.yaml"), bytes);
        for bytes in [
            &b"\xc3\xa9"[..],
            b"\xef\xbb\xbf\xc3\xa9",
            b"\xff\xfe\xe9\0",
            b"\xfe\xff\0\xe9",
        ] {
            assert_eq!(decode(bytes).unwrap().text, "é");
        }
        assert_eq!(
            decode(b"\xe9").unwrap_err().to_string(),
            "cannot read a.yaml: it is not valid UTF-8; save it as UTF-8"
        );
    }
}
