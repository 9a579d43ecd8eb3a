//! In-memory listeners, addressed by host name, that replace TCP in unit tests.

use std::collections::BTreeMap;
use std::io;

use parking_lot::Mutex;
use tokio::io::DuplexStream;

use crate::ids::generate_random_id;

/// `.invalid` is a reserved top-level domain, so no real broker has such a host name.
const HOST_SUFFIX: &str = ".test-peer.invalid";

/// Returns the client's end of a new connection, or `None` to refuse it.
type Acceptor = Box<dyn Fn() -> Option<DuplexStream> + Send>;

static ACCEPTORS: Mutex<BTreeMap<String, Acceptor>> = Mutex::new(BTreeMap::new());

/// Accepts connections to a generated host name, until it is dropped.
pub struct MemoryListener {
    host: String,
}

impl MemoryListener {
    pub fn bind(acceptor: Acceptor) -> Self {
        let host = format!("{}{HOST_SUFFIX}", generate_random_id(12));
        ACCEPTORS.lock().insert(host.clone(), acceptor);
        Self { host }
    }

    pub fn host(&self) -> &str {
        &self.host
    }
}

impl Drop for MemoryListener {
    fn drop(&mut self) {
        ACCEPTORS.lock().remove(&self.host);
    }
}

/// Connects to the listener named `host`. Returns `None` if `host` is not an in-memory host name.
pub fn connect(host: &str) -> Option<io::Result<DuplexStream>> {
    if !host.ends_with(HOST_SUFFIX) {
        return None;
    }
    let stream = ACCEPTORS.lock().get(host).and_then(|accept| accept());
    Some(stream.ok_or_else(|| io::ErrorKind::ConnectionRefused.into()))
}
