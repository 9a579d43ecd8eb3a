//! The reads from the API server that one admission request needs.
//!
//! They end at the request's deadline, and a failed one never rejects the request. Of another namespace, only the
//! objects that admit the request's namespace are visible, so no warning reveals any other. Secrets are never listed.

use std::fmt::Debug;

use futures::{StreamExt, stream};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client, ResourceExt};
use queueside_crds::catalog::Labels;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::resource::Spec;
use queueside_crds::suggestion::format_suggestion;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};

use super::references::Reference;
use super::resources::NamespacePolicies;

/// The API server truncates warnings that exceed 4,096 characters in total.
pub const MAX_WARNINGS: usize = 10;
const CONCURRENT_READS: usize = 16;
const PAGE_SIZE: u32 = 250;

/// Reads on behalf of one object that is being admitted.
pub struct Lookup<'a> {
    client: &'a Client,
    namespace: &'a str,
    deadline: Instant,
    namespace_labels: OnceCell<Labels>,
}

impl<'a> Lookup<'a> {
    pub fn new(client: &'a Client, namespace: &'a str, deadline: Instant) -> Self {
        Self {
            client,
            namespace,
            deadline,
            namespace_labels: OnceCell::new(),
        }
    }

    /// Reads the namespace's LimitRanges and ResourceQuotas. Those that cannot be read are left out.
    pub async fn read_policies(&self) -> NamespacePolicies {
        let (limit_ranges, quotas) = tokio::join!(self.list_policies(), self.list_policies());
        NamespacePolicies { limit_ranges, quotas }
    }

    async fn list_policies<K>(&self) -> Vec<K>
    where
        K: kube::Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + Debug
            + DeserializeOwned,
    {
        let api = Api::<K>::namespaced(self.client.clone(), self.namespace);
        let list = self
            .run_read(&K::plural(&()), api.list(&ListParams::default()))
            .await;
        list.map(|list| list.items).unwrap_or_default()
    }

    /// Returns a warning for each of the first `MAX_WARNINGS` references whose target is not visible.
    pub async fn check_references(&self, references: Vec<Reference>) -> Vec<String> {
        let check_reference = |reference: Reference| async move {
            let is_visible = self
                .run_read(&reference.field, self.is_target_visible(&reference))
                .await;
            (is_visible == Some(false)).then_some(reference)
        };
        let broken_references: Vec<Reference> = stream::iter(references)
            .map(check_reference)
            .buffered(CONCURRENT_READS)
            .take_until(tokio::time::sleep_until(self.deadline))
            .filter_map(std::future::ready)
            .take(MAX_WARNINGS)
            .collect()
            .await;
        let mut warnings = Vec::new();
        for reference in broken_references {
            let suggestion = self
                .run_read(&reference.field, self.suggest_name(&reference))
                .await;
            warnings.push(reference.format_warning(self.namespace) + &suggestion.unwrap_or_default());
        }
        warnings
    }

    async fn run_read<T>(&self, subject: &str, read: impl Future<Output = kube::Result<T>>) -> Option<T> {
        let error = match timeout_at(self.deadline, read).await {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => error.to_string(),
            Err(elapsed) => elapsed.to_string(),
        };
        tracing::warn!(
            namespace = self.namespace,
            subject,
            error,
            "the injector cannot read from the API server"
        );
        None
    }

    fn get_api(&self, key: &ObjectKey) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), &key.namespace, &key.kind.to_api_resource())
    }

    async fn is_target_visible(&self, reference: &Reference) -> kube::Result<bool> {
        let target = &reference.target;
        let api = self.get_api(target);
        if *target.namespace == *self.namespace {
            return Ok(api.get_metadata_opt(&target.name).await?.is_some());
        }
        match ignore_unwatched_namespace(api.get_opt(&target.name).await)?.flatten() {
            Some(object) => self.is_object_visible(reference, &object).await,
            None => Ok(false),
        }
    }

    /// `object` has the kind and the namespace of the reference's target.
    async fn is_object_visible(&self, reference: &Reference, object: &DynamicObject) -> kube::Result<bool> {
        if *reference.target.namespace == *self.namespace {
            return Ok(true);
        }
        match (
            Spec::from_value(reference.target.kind, &object.data["spec"]),
            reference.verb,
        ) {
            (Ok(Spec::Destination(spec)), Some(verb)) => Ok(spec.is_allowed(self.namespace, verb)),
            (Ok(Spec::Broker(spec)), _) => {
                let labels = self
                    .namespace_labels
                    .get_or_try_init(|| self.read_labels())
                    .await?;
                let get_label = |label: &str| labels.get(label).map(String::as_str);
                Ok(spec
                    .tenants
                    .iter()
                    .any(|tenant| tenant.namespace_selector.matches(get_label)))
            }
            _ => Ok(false),
        }
    }

    async fn read_labels(&self) -> kube::Result<Labels> {
        let namespace = Api::<Namespace>::all(self.client.clone())
            .get(self.namespace)
            .await?;
        Ok(namespace.metadata.labels.unwrap_or_default())
    }

    /// Returns the end of a warning: a Topic in place of a Queue or the reverse, or else the nearest visible name.
    async fn suggest_name(&self, reference: &Reference) -> kube::Result<String> {
        let name = reference.target.name.clone();
        let other_kind = match reference.target.kind {
            Kind::Secret => return Ok(String::new()),
            Kind::Queue => Some(Kind::Topic),
            Kind::Topic => Some(Kind::Queue),
            Kind::Broker | Kind::Endpoint => None,
        };
        if let Some(kind) = other_kind {
            let mut alternative = reference.clone();
            alternative.target.kind = kind;
            if self.is_target_visible(&alternative).await? {
                return Ok(format!("; {name:?} is a {kind}"));
            }
        }
        let names = self.list_visible_names(reference).await?;
        // Comparing thousands of long names would delay the other admission requests.
        let suggestion = tokio::task::spawn_blocking(move || format_suggestion(&name, names)).await;
        Ok(suggestion.unwrap_or_default())
    }

    async fn list_visible_names(&self, reference: &Reference) -> kube::Result<Vec<String>> {
        let api = self.get_api(&reference.target);
        let mut parameters = ListParams::default().limit(PAGE_SIZE);
        let mut names = Vec::new();
        while let Some(page) = ignore_unwatched_namespace(api.list(&parameters).await)? {
            for object in &page.items {
                if self.is_object_visible(reference, object).await? {
                    names.push(object.name_any());
                }
            }
            parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                break;
            }
        }
        Ok(names)
    }
}

/// The operator may not read a namespace outside `watchNamespaces`, and cannot use its resources either.
fn ignore_unwatched_namespace<T>(result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(None),
        result => result.map(Some),
    }
}
