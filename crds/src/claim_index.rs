//! An index of the names on brokers that resources request. Each resource has at most one name in an index.

use std::collections::HashMap;
use std::sync::Arc;

use crate::key::ObjectKey;

/// Maps resources to names, and names to the resources that request them.
#[derive(Debug, Default)]
pub(crate) struct ClaimIndex {
    claimants: HashMap<Arc<str>, Vec<ObjectKey>>,
    names: HashMap<ObjectKey, Arc<str>>,
}

impl ClaimIndex {
    /// Replaces the name that `key` requests, or removes it if `name` is `None`.
    pub fn set_name(&mut self, key: &ObjectKey, name: Option<&str>) {
        if let Some(old_name) = self.names.remove(key)
            && let Some(claimants) = self.claimants.get_mut(&old_name)
        {
            claimants.retain(|claimant| claimant != key);
            if claimants.is_empty() {
                self.claimants.remove(&old_name);
            }
        }
        if let Some(name) = name.map(Arc::<str>::from) {
            self.claimants.entry(name.clone()).or_default().push(key.clone());
            self.names.insert(key.clone(), name);
        }
    }

    /// Returns the name that `key` requests.
    pub fn get_name(&self, key: &ObjectKey) -> Option<&str> {
        self.names.get(key).map(Arc::as_ref)
    }

    /// Lists the resources that request `name`, on any broker.
    pub fn list_claimants<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a ObjectKey> + use<'a> {
        self.claimants.get(name).into_iter().flatten()
    }
}
