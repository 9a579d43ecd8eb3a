//! A bounded set of resources of one kind, with ids that start at 0 and are never reused.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, ErrorKind};

pub trait Closeable {
    /// Called once, when the resource is removed. Operations that wait on it must end.
    fn close(&self);
}

pub struct ResourceCollection<T> {
    /// The singular name of the resource, for errors.
    kind: &'static str,
    /// Describes the parent, for errors.
    parent: String,
    max_count: usize,
    state: Mutex<CollectionState<T>>,
}

struct CollectionState<T> {
    next_id: u64,
    resources: BTreeMap<u64, Arc<T>>,
}

impl<T: Closeable> ResourceCollection<T> {
    pub fn new(kind: &'static str, parent: String, max_count: usize) -> Self {
        let state = CollectionState {
            next_id: 0,
            resources: BTreeMap::new(),
        };
        Self {
            kind,
            parent,
            max_count,
            state: Mutex::new(state),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().resources.is_empty()
    }

    /// Fails with `Busy` if the collection is full.
    pub fn check_capacity(&self) -> Result<(), Error> {
        let count = self.state.lock().resources.len();
        let Self {
            kind,
            parent,
            max_count,
            ..
        } = self;
        if count < *max_count {
            return Ok(());
        }
        let detail = format!(
            "{kind} limit reached: {parent} has {count} of {max_count} {kind}s; delete a {kind} first"
        );
        Err(Error::new(ErrorKind::Busy, detail))
    }

    /// Adds the resource that `create` builds from its id.
    pub fn insert_with(&self, create: impl FnOnce(u64) -> T) -> Result<(u64, Arc<T>), Error> {
        self.check_capacity()?;
        let mut state = self.state.lock();
        let id = state.next_id;
        state.next_id += 1;
        let resource = Arc::new(create(id));
        state.resources.insert(id, resource.clone());
        Ok((id, resource))
    }

    /// Fails with `Gone` if `id` has been removed, and with `NotFound` if it never existed.
    pub fn get(&self, id: u64) -> Result<Arc<T>, Error> {
        let state = self.state.lock();
        match state.resources.get(&id) {
            Some(resource) => Ok(resource.clone()),
            None if id < state.next_id => Err(removed_error(self.kind)),
            None => Err(Error::new(
                ErrorKind::NotFound,
                format!("{} has no {} {id}", self.parent, self.kind),
            )),
        }
    }

    /// Returns all resources with their ids, oldest first.
    pub fn list(&self) -> Vec<(u64, Arc<T>)> {
        let state = self.state.lock();
        state
            .resources
            .iter()
            .map(|(id, resource)| (*id, resource.clone()))
            .collect()
    }

    pub fn remove(&self, id: u64) -> Result<Arc<T>, Error> {
        let resource = self.get(id)?;
        self.state.lock().resources.remove(&id);
        resource.close();
        Ok(resource)
    }

    pub fn remove_where(&self, predicate: impl Fn(&T) -> bool) {
        let removed: Vec<_> = self
            .state
            .lock()
            .resources
            .extract_if(.., |_, resource| predicate(resource))
            .collect();
        for (_, resource) in removed {
            resource.close();
        }
    }

    pub fn remove_all(&self) {
        self.remove_where(|_| true);
    }
}

pub fn removed_error(kind: &str) -> Error {
    Error::new(ErrorKind::Gone, format!("this {kind} has been removed"))
}
