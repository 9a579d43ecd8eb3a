//! Collects names from the documents that contain JSON schemas: the CRDs and the OpenAPI description.

use e2e::fixtures::{get_binary_path, run_command};
use tokio::process::Command;

use super::Names;
use crate::prelude::*;

/// Collects the kinds, their short names, printer columns, fields and enum values from `queueside-operator crds`.
pub async fn collect_crd_names() -> Result<Names> {
    let yaml = run_command(
        Command::new(get_binary_path("queueside-operator").await?).arg("crds"),
        "",
    )
    .await?;
    let mut names = Names::new();
    for crd in serde_saphyr::from_multiple::<Value>(&yaml)? {
        let crd_names = &crd["spec"]["names"];
        let kind = to_text(&crd_names["kind"]);
        names.insert(format!("{kind} resource {}", to_text(&crd["metadata"]["name"])));
        for field in ["shortNames", "categories"] {
            names.extend(
                iter_array(&crd_names[field]).map(|name| format!("{kind} {field} {}", to_text(name))),
            );
        }
        for version in iter_array(&crd["spec"]["versions"]) {
            let prefix = format!("{kind} {}", to_text(&version["name"]));
            for column in iter_array(&version["additionalPrinterColumns"]) {
                names.insert(format!("{prefix} column {}", to_text(&column["name"])));
            }
            collect_schema_names(
                &format!("{prefix} "),
                &version["schema"]["openAPIV3Schema"],
                &mut names,
            );
        }
    }
    Ok(names)
}

/// Collects the operation ids, parameters, headers, media types, schemas, properties and enum values of `api`.
pub fn parse_openapi_names(api: &Value) -> Names {
    let mut names = Names::new();
    for (path, path_item) in iter_object(&api["paths"]) {
        for (method, operation) in iter_object(path_item) {
            let prefix = format!("operation {}", to_text(&operation["operationId"]));
            names.insert(format!("{prefix} route {} {path}", method.to_uppercase()));
            for parameter in iter_array(&operation["parameters"]) {
                let name = format!(
                    "{prefix} {} {}",
                    to_text(&parameter["in"]),
                    to_text(&parameter["name"])
                );
                collect_schema_names(&name, &parameter["schema"], &mut names);
                names.insert(name);
            }
            collect_body_names(
                &format!("{prefix} request"),
                &operation["requestBody"],
                &mut names,
            );
            for (status, response) in iter_object(&operation["responses"]) {
                collect_body_names(&format!("{prefix} response {status}"), response, &mut names);
            }
        }
    }
    for (schema_name, schema) in iter_object(&api["components"]["schemas"]) {
        let name = format!("schema {schema_name}");
        collect_schema_names(&name, schema, &mut names);
        names.insert(name);
    }
    names
}

fn collect_body_names(prefix: &str, body: &Value, names: &mut Names) {
    for (header, _) in iter_object(&body["headers"]) {
        names.insert(format!("{prefix} header {header}"));
    }
    for (media_type, content) in iter_object(&body["content"]) {
        names.insert(format!("{prefix} {media_type}"));
        collect_schema_names(&format!("{prefix} body"), &content["schema"], names);
    }
}

/// Adds the path of every property and enum value in `schema`. References are not followed.
fn collect_schema_names(path: &str, schema: &Value, names: &mut Names) {
    if !schema.is_object() {
        return;
    }
    for (property, property_schema) in iter_object(&schema["properties"]) {
        let property_path = format!("{path}.{property}");
        collect_schema_names(&property_path, property_schema, names);
        names.insert(property_path);
    }
    for value in iter_array(&schema["enum"]).filter(|value| !value.is_null()) {
        names.insert(format!("{path} = {}", to_text(value)));
    }
    collect_schema_names(&format!("{path}[]"), &schema["items"], names);
    collect_schema_names(&format!("{path}.*"), &schema["additionalProperties"], names);
    for combinator in ["allOf", "anyOf", "oneOf"] {
        for subschema in iter_array(&schema[combinator]) {
            collect_schema_names(path, subschema, names);
        }
    }
}

pub fn iter_object(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// Returns a JSON string without its quotes, and any other value as JSON.
pub fn to_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
