//! The `import` command: prints Queue and Topic resources for the objects that exist on a broker.
//!
//! It only reads from the broker. Every object that the resources do not describe is named on standard error, with
//! the reason. That is not a failure, because most brokers have such objects. The lines are YAML comments, so the
//! output stays valid where both streams are merged.

mod manifest;
mod selection;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

use anyhow::bail;

use super::ManifestArgs;
use crate::provision;

/// Imports from the only Broker in `files`, and writes the resources to standard output.
pub async fn run(files: &ManifestArgs) -> anyhow::Result<()> {
    let manifests = files.read()?;
    let catalog = manifests.catalog();
    let brokers: Vec<_> = catalog
        .keys()
        .filter_map(|key| Some((key, catalog.get_broker_spec(key)?)))
        .collect();
    let [(broker, broker_spec)] = brokers[..] else {
        bail!(
            "the files must contain exactly one Broker, but contain {}",
            brokers.len()
        );
    };
    let Some(management_config) = catalog.resolve_management_config(broker)? else {
        bail!(
            "cannot import from {broker}: type {} has no management API",
            broker_spec.broker_type
        );
    };
    let listing = provision::connect(broker, &management_config)?
        .list_importable()
        .await?;
    let listing = selection::select_resolvable(listing, broker, broker_spec);

    let mut output = io::stdout().lock();
    for destination in &listing.destinations {
        let resource = manifest::build_manifest(destination, broker);
        write!(output, "---\n{}", serde_saphyr::to_string(&resource)?)?;
    }
    output.flush()?;
    let mut error_output = io::stderr().lock();
    for object in &listing.skipped {
        writeln!(error_output, "# Not imported: {object}")?;
    }
    Ok(())
}
