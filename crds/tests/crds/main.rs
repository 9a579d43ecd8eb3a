//! Tests of the crate's public interface: from manifests to names, permissions and sidecar configs.

mod catalog;
mod manifests;
mod resolve;
mod schema;
mod topology;

use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::manifests::Manifests;

/// Formats one YAML document. `spec` is the content of a flow mapping, without the braces.
fn format_resource(kind: &str, namespaced_name: &str, spec: &str) -> String {
    let (namespace, name) = namespaced_name.split_once('/').unwrap();
    let type_header = format!("apiVersion: queueside.dev/v1alpha1\nkind: {kind}");
    format!("---\n{type_header}\nmetadata: {{name: {name}, namespace: {namespace}}}\nspec: {{{spec}}}\n")
}

fn parse_manifests(text: &str) -> Manifests {
    let mut manifests = Manifests::default();
    manifests.add("test.yaml", text).unwrap();
    manifests
}

fn parse_key(kind: Kind, namespaced_name: &str) -> ObjectKey {
    ObjectKey::from_namespaced_name(kind, namespaced_name).unwrap()
}
