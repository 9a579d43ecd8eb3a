//! Tests that the Helm chart and the reference documentation match the generated CRDs.

use queueside_crds::key::Kind;
use queueside_crds::schema;
use serde_json::Value;

#[test]
fn chart_crds_match_generated_crds() {
    let is_stale =
        include_str!("../../../charts/queueside/files/crds.yaml") != schema::render_yaml().unwrap();
    assert!(
        !is_stale,
        "run: cargo run --bin queueside-operator crds > charts/queueside/files/crds.yaml"
    );
}

/// Lists the name and the schema of every field in `schema`, recursively.
fn list_fields(schema: &Value) -> Vec<(&String, &Value)> {
    let properties = schema.get("items").unwrap_or(schema)["properties"]
        .as_object()
        .into_iter()
        .flatten();
    properties
        .flat_map(|(name, field)| [vec![(name, field)], list_fields(field)].concat())
        .collect()
}

#[test]
fn every_field_has_description_and_reference_entry() {
    let reference = include_str!("../../../docs/resources.md");
    for kind in Kind::CUSTOM {
        let definition = schema::build_definition(kind);
        for (name, field) in list_fields(&definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]) {
            assert!(
                field["description"].is_string(),
                "{kind}'s {name} has no description"
            );
            let is_documented = ['`', '.'].iter().any(|prefix| {
                ['`', '.', '[']
                    .iter()
                    .any(|suffix| reference.contains(&format!("{prefix}{name}{suffix}")))
            });
            assert!(is_documented, "docs/resources.md lacks {kind}'s {name}");
        }
    }
}
