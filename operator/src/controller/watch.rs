//! Watches on the API server, each reduced to a stream of [`WatchEvent`]s.
//!
//! Static watches cover the four kinds, namespaces and the config Secrets. Every other Secret has a watch
//! of its own for as long as a resource references it, so that no unrelated Secret is ever read.

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;
use std::pin::pin;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use k8s_openapi::jiff::Timestamp;
use kube::api::DynamicObject;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use queueside_config::SecretString;
use queueside_crds::catalog::{Labels, SECRET_KEYS, SecretData};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::resource::Spec;
use queueside_crds::spec::FieldError;
use queueside_crds::status::Status;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::config_secret::{self, ObservedSecret};

/// On an Endpoint: each new value rotates its passwords.
pub const ROTATE_ANNOTATION: &str = "queueside.dev/rotate";
/// On a Topic: the retained subscriptions to delete. The operator removes it when they are deleted.
pub const DELETE_SUBSCRIPTIONS_ANNOTATION: &str = "queueside.dev/delete-subscriptions";
/// The number of events that the watches may be ahead of the controller.
pub const EVENT_BUFFER_SIZE: usize = 256;
/// Small, because a whole page is in memory at once.
const PAGE_SIZE: u32 = 100;

/// A change to one object. `None` means that the object has been deleted.
pub enum ObjectChange {
    /// A Broker, Queue, Topic or Endpoint.
    Resource(ObjectKey, Option<Box<ResourceSnapshot>>),
    /// A namespace, by name.
    Namespace(String, Option<NamespaceSnapshot>),
    /// The config Secret of this Endpoint.
    ConfigSecret(ObjectKey, Option<ObservedSecret>),
    /// A Secret that a resource references.
    Secret(ObjectKey, Option<SecretData>),
}

/// What a watch reports.
pub enum WatchEvent {
    /// An object has been created, changed or deleted.
    Changed(ObjectChange),
    /// One of the static watches has delivered its first list.
    InitialListDone,
    /// The watch on this Secret has had its first response, which may have been an error.
    SecretSynced(ObjectKey),
}

/// The parts of a resource's metadata that the controller uses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    pub uid: String,
    pub generation: i64,
    pub deletion_timestamp: Option<Timestamp>,
    pub finalizers: Vec<String>,
    /// The value of [`DELETE_SUBSCRIPTIONS_ANNOTATION`] on a Topic, or else of [`ROTATE_ANNOTATION`].
    pub action_annotation: Option<String>,
}

/// One version of a resource.
pub struct ResourceSnapshot {
    pub metadata: Metadata,
    /// The creation timestamp, in seconds since the epoch.
    pub created: i64,
    pub spec: Result<Spec, FieldError>,
    pub status: Status,
}

/// One version of a namespace.
pub struct NamespaceSnapshot {
    pub labels: Labels,
    pub is_terminating: bool,
}

/// Owns the watch tasks, which stop when it is dropped.
pub struct Watches {
    client: Client,
    sender: mpsc::Sender<WatchEvent>,
    static_watches: Vec<AbortOnDropHandle<()>>,
    initial_list_count: usize,
    secret_watches: HashMap<ObjectKey, AbortOnDropHandle<()>>,
    unsynced_secrets: HashSet<ObjectKey>,
}

impl Watches {
    /// Starts the static watches on `namespaces`, or on all namespaces if that is empty.
    pub fn start(client: Client, namespaces: &[String]) -> (Self, mpsc::Receiver<WatchEvent>) {
        let (sender, receiver) = mpsc::channel(EVENT_BUFFER_SIZE);
        let mut watches = Self {
            client,
            sender,
            static_watches: Vec::new(),
            initial_list_count: 0,
            secret_watches: HashMap::new(),
            unsynced_secrets: HashSet::new(),
        };
        watches.add_static_watch(
            Api::all(watches.client.clone()),
            watcher::Config::default(),
            reduce_namespace,
        );
        if namespaces.is_empty() {
            watches.watch_namespace(None);
        }
        for namespace in namespaces {
            watches.watch_namespace(Some(namespace));
        }
        (watches, receiver)
    }

    fn watch_namespace(&mut self, namespace: Option<&str>) {
        for kind in Kind::CUSTOM {
            let api = match namespace {
                Some(namespace) => {
                    Api::namespaced_with(self.client.clone(), namespace, &kind.to_api_resource())
                }
                None => Api::all_with(self.client.clone(), &kind.to_api_resource()),
            };
            self.add_static_watch(api, watcher::Config::default(), move |path, object| {
                let snapshot = object.map(|object| reduce_resource(kind, object));
                Some(ObjectChange::Resource(
                    ObjectKey::from_namespaced_name(kind, path)?,
                    snapshot,
                ))
            });
        }
        let api = match namespace {
            Some(namespace) => Api::<Secret>::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        let config = watcher::Config::default().labels(config_secret::ENDPOINT_LABEL);
        self.add_static_watch(api, config, |path, secret| {
            let observed = secret.as_ref().map(ObservedSecret::from);
            Some(ObjectChange::ConfigSecret(
                config_secret::parse_endpoint_key(path)?,
                observed,
            ))
        });
    }

    fn add_static_watch<K: Watched>(
        &mut self,
        api: Api<K>,
        config: watcher::Config,
        reduce: impl Reducer<K>,
    ) {
        let config = config.page_size(PAGE_SIZE);
        let task = spawn_watch(
            api,
            config,
            self.sender.clone(),
            WatchEvent::InitialListDone,
            reduce,
        );
        self.static_watches.push(task);
    }

    /// Records a [`WatchEvent::InitialListDone`].
    pub fn record_initial_list(&mut self) {
        self.initial_list_count += 1;
    }

    /// Returns true once every static watch has delivered its first list.
    pub fn has_initial_lists(&self) -> bool {
        self.initial_list_count == self.static_watches.len()
    }

    /// Starts a watch on one Secret, unless there is one.
    pub fn watch_secret(&mut self, key: &ObjectKey) {
        if self.secret_watches.contains_key(key) {
            return;
        }
        let api = Api::<Secret>::namespaced(self.client.clone(), &key.namespace);
        let config = watcher::Config::default().fields(&format!("metadata.name={}", key.name));
        let synced_event = WatchEvent::SecretSynced(key.clone());
        let task = spawn_watch(api, config, self.sender.clone(), synced_event, |path, secret| {
            Some(ObjectChange::Secret(
                ObjectKey::from_namespaced_name(Kind::Secret, path)?,
                secret.map(reduce_secret),
            ))
        });
        self.secret_watches.insert(key.clone(), task);
        self.unsynced_secrets.insert(key.clone());
    }

    /// Stops the watch on one Secret.
    pub fn unwatch_secret(&mut self, key: &ObjectKey) {
        self.secret_watches.remove(key);
        self.unsynced_secrets.remove(key);
    }

    /// Records a [`WatchEvent::SecretSynced`].
    pub fn record_secret_sync(&mut self, key: &ObjectKey) {
        self.unsynced_secrets.remove(key);
    }

    /// Returns true if `key` is a watched Secret whose first response has not arrived.
    pub fn is_secret_unsynced(&self, key: &ObjectKey) -> bool {
        self.unsynced_secrets.contains(key)
    }
}

trait Watched: Resource + Clone + DeserializeOwned + Debug + Send + 'static {}
impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Watched for K {}

/// Converts an object, given with its `namespace/name`, to a change.
trait Reducer<K>: Fn(&str, Option<K>) -> Option<ObjectChange> + Send + Sync + 'static {}
impl<K, F: Fn(&str, Option<K>) -> Option<ObjectChange> + Send + Sync + 'static> Reducer<K> for F {}

/// Reports every change and, after the watch has been interrupted, the objects that were deleted meanwhile.
/// Sends `synced_event` after the first list.
fn spawn_watch<K: Watched>(
    api: Api<K>,
    config: watcher::Config,
    sender: mpsc::Sender<WatchEvent>,
    synced_event: WatchEvent,
    reduce: impl Reducer<K>,
) -> AbortOnDropHandle<()> {
    let format_path =
        |object: &K| format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any());
    AbortOnDropHandle::new(tokio::spawn(async move {
        let url = api.resource_url().to_owned();
        let mut stream = pin!(watcher(api, config).default_backoff());
        let mut known_paths = HashSet::new();
        let mut unlisted_paths = HashSet::new();
        let mut synced_event = Some(synced_event);
        while let Some(item) = stream.next().await {
            let mut changes = Vec::new();
            let mut is_synced = false;
            match item {
                Ok(watcher::Event::Init) => unlisted_paths.extend(known_paths.drain()),
                Ok(watcher::Event::InitApply(object) | watcher::Event::Apply(object)) => {
                    let path = format_path(&object);
                    unlisted_paths.remove(&path);
                    changes.extend(reduce(&path, Some(object)));
                    known_paths.insert(path);
                }
                Ok(watcher::Event::Delete(object)) => {
                    let path = format_path(&object);
                    known_paths.remove(&path);
                    changes.extend(reduce(&path, None));
                }
                Ok(watcher::Event::InitDone) => {
                    let deleted_paths = std::mem::take(&mut unlisted_paths);
                    changes.extend(deleted_paths.iter().filter_map(|path| reduce(path, None)));
                    is_synced = true;
                }
                // A watch that has fallen behind restarts with a list.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => {
                    tracing::warn!(path = url, %error, "cannot watch; are the CRDs installed, and does RBAC allow it?");
                    // A Secret that cannot be read counts as missing, so that its resources get a status.
                    is_synced = matches!(synced_event, Some(WatchEvent::SecretSynced(_)));
                }
            }
            let events = changes
                .into_iter()
                .map(WatchEvent::Changed)
                .chain(synced_event.take_if(|_| is_synced));
            for event in events {
                if sender.send(event).await.is_err() {
                    return;
                }
            }
        }
    }))
}

fn reduce_namespace(path: &str, namespace: Option<Namespace>) -> Option<ObjectChange> {
    let snapshot = namespace.map(|namespace| NamespaceSnapshot {
        labels: namespace.metadata.labels.unwrap_or_default(),
        is_terminating: namespace.metadata.deletion_timestamp.is_some(),
    });
    Some(ObjectChange::Namespace(
        path.strip_prefix('/')?.to_owned(),
        snapshot,
    ))
}

fn reduce_resource(kind: Kind, object: DynamicObject) -> Box<ResourceSnapshot> {
    let DynamicObject { metadata, data, .. } = object;
    let annotation = if kind == Kind::Topic {
        DELETE_SUBSCRIPTIONS_ANNOTATION
    } else {
        ROTATE_ANNOTATION
    };
    Box::new(ResourceSnapshot {
        metadata: Metadata {
            uid: metadata.uid.unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            deletion_timestamp: metadata.deletion_timestamp.map(|time| time.0),
            finalizers: metadata.finalizers.unwrap_or_default(),
            action_annotation: metadata
                .annotations
                .and_then(|mut annotations| annotations.remove(annotation)),
        },
        created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
        spec: Spec::from_value(kind, &data["spec"]),
        status: Status::deserialize(&data["status"]).unwrap_or_default(),
    })
}

fn reduce_secret(secret: Secret) -> SecretData {
    let mut data = secret.data.unwrap_or_default();
    let take_text =
        |key: &'static str| Some((key, SecretString(String::from_utf8(data.remove(key)?.0).ok()?)));
    SECRET_KEYS.into_iter().filter_map(take_text).collect()
}
