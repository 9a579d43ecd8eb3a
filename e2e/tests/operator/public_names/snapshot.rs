//! Compares a set of names with the committed files of its category, or records it in them.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::bail;
use e2e::fixtures::retry_until_ok;
use e2e::fixtures::tools::get_repository_root;

use crate::prelude::*;

const RECORD_VARIABLE: &str = "QUEUESIDE_RECORD_NAMES";

/// One line of a snapshot file for each name, in sorted order.
pub type Names = BTreeSet<String>;

/// The committed names of one category.
pub struct Snapshot {
    category: String,
    released: Names,
    added: Names,
    /// If false, the observed names may vary between runs, so only the released ones are checked.
    tracks_additions: bool,
}

impl Snapshot {
    pub fn load(category: &str) -> Result<Self> {
        let added_path = get_path("added", category);
        Ok(Self {
            category: category.to_owned(),
            released: read_names(get_path("released", category))?,
            added: if added_path.exists() {
                read_names(added_path)?
            } else {
                Names::new()
            },
            tracks_additions: true,
        })
    }

    pub fn without_addition_tracking(self) -> Self {
        Self {
            tracks_additions: false,
            ..self
        }
    }

    /// For names that appear asynchronously: collects until all committed names are present, then verifies.
    pub async fn wait_and_verify(&self, collect_names: impl AsyncFn() -> Result<Names>) -> Result<()> {
        let is_recording = std::env::var_os(RECORD_VARIABLE).is_some();
        let actual = retry_until_ok(&format!("the names of {}", self.category), || async {
            let actual = collect_names().await?;
            self.ensure_released_names_exist(&actual)?;
            if !is_recording {
                self.ensure_added_names_exist(&actual)?;
            }
            Ok(actual)
        })
        .await?;
        self.verify(&actual)
    }

    /// Fails if `actual` lacks a released name. Then records `actual` if `QUEUESIDE_RECORD_NAMES` is set, or else
    /// fails if its other names differ from the listed additions.
    pub fn verify(&self, actual: &Names) -> Result<()> {
        ensure!(!actual.is_empty(), "collected no names for {}", self.category);
        self.ensure_released_names_exist(actual)?;
        let additions = if self.tracks_additions {
            actual - &self.released
        } else {
            Names::new()
        };
        match std::env::var(RECORD_VARIABLE).ok().as_deref() {
            Some("released") => {
                write_names(get_path("released", &self.category), actual)?;
                write_names(get_path("added", &self.category), &Names::new())
            }
            Some("added") => write_names(get_path("added", &self.category), &additions),
            Some(mode) => bail!("{RECORD_VARIABLE} is {mode:?}; expected \"added\" or \"released\""),
            None => {
                self.ensure_added_names_exist(actual)?;
                let unlisted = &additions - &self.added;
                ensure!(
                    unlisted.is_empty(),
                    "no released name is missing, but these new names are not in added/{}.txt; if they are \
                     intended, rerun with {RECORD_VARIABLE}=added:\n{}",
                    self.category,
                    format_lines(&unlisted)
                );
                Ok(())
            }
        }
    }

    fn ensure_released_names_exist(&self, actual: &Names) -> Result<()> {
        let missing = &self.released - actual;
        ensure!(
            missing.is_empty(),
            "these names in released/{}.txt were renamed or removed:\n{}",
            self.category,
            format_lines(&missing)
        );
        Ok(())
    }

    fn ensure_added_names_exist(&self, actual: &Names) -> Result<()> {
        let missing = &self.added - actual;
        ensure!(
            missing.is_empty(),
            "these unreleased names in added/{}.txt do not exist; if that is intended, rerun with \
             {RECORD_VARIABLE}=added:\n{}",
            self.category,
            format_lines(&missing)
        );
        Ok(())
    }
}

fn get_path(directory: &str, category: &str) -> PathBuf {
    get_repository_root().join(format!(
        "e2e/tests/operator/public_names/{directory}/{category}.txt"
    ))
}

fn read_names(path: PathBuf) -> Result<Names> {
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.lines().map(str::to_owned).collect())
}

/// Writes `names` to `path`, or removes the file if there are none.
fn write_names(path: PathBuf, names: &Names) -> Result<()> {
    if !names.is_empty() {
        fs::create_dir_all(path.parent().context("the snapshot path has no parent")?)?;
        fs::write(path, format_lines(names))?;
    } else if path.exists() {
        fs::remove_file(path)?;
    }
    Ok(())
}

fn format_lines(names: &Names) -> String {
    names.iter().map(|name| format!("{name}\n")).collect()
}
