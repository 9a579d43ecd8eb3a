//! Converts one YAML document to the objects that queueside uses, applying the same rules as the API server.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use crate::catalog::{Labels, SECRET_KEYS, SecretData};
use crate::key::{API_VERSION, GROUP, Kind, ObjectKey};
use crate::resource::Spec;
use crate::spec::{FieldError, deserialize_field, validate_metadata};
use queueside_config::SecretString;

/// An object that affects resolution.
pub(super) enum Object {
    Namespace {
        name: String,
        labels: Labels,
    },
    Secret {
        key: ObjectKey,
        data: SecretData,
    },
    Resource {
        key: ObjectKey,
        spec: Spec,
        /// `metadata.creationTimestamp`, in seconds since the Unix epoch.
        created: Option<i64>,
        status_name: Option<String>,
    },
}

const METADATA_FIELDS: &str = "name generateName namespace selfLink uid resourceVersion generation creationTimestamp \
    deletionTimestamp deletionGracePeriodSeconds labels annotations ownerReferences finalizers managedFields";

/// Appends the objects of `document`, which may be a `List`, to `objects`. Skips kinds that queueside does
/// not use.
pub(super) fn collect_objects(mut document: Value, objects: &mut Vec<Object>) -> Result<(), FieldError> {
    remove_nulls(&mut document);
    collect_object(&document, objects)
}

/// Removes null fields, which Kubernetes treats as absent.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

fn collect_object(object: &Value, objects: &mut Vec<Object>) -> Result<(), FieldError> {
    let get_string = |field: &str| {
        object[field]
            .as_str()
            .ok_or_else(|| FieldError::new(field, "is missing: it is required in every Kubernetes object"))
    };
    let kind = get_string("kind")?;
    let api_version = get_string("apiVersion")?;
    if kind.ends_with("List")
        && let Some(items) = object["items"].as_array()
    {
        for (index, item) in items.iter().enumerate() {
            collect_object(item, objects).map_err(|error| error.with_parent(&format!("items[{index}]")))?;
        }
        return Ok(());
    }
    match (api_version, kind) {
        ("v1", "Namespace") => {
            // Only the name in the key is used.
            let (key, metadata) = parse_metadata(Kind::Secret, object)?;
            objects.push(Object::Namespace {
                name: key.name.to_string(),
                labels: metadata.labels.unwrap_or_default(),
            });
        }
        ("v1", "Secret") => {
            validate_field_names(object, "apiVersion kind metadata type immutable data stringData")?;
            objects.push(Object::Secret {
                key: parse_metadata(Kind::Secret, object)?.0,
                data: parse_secret_data(object)?,
            });
        }
        (API_VERSION, _) if !kind.ends_with("List") => objects.push(parse_resource(kind, object)?),
        (API_VERSION, _) => {}
        _ => reject_misspelled_type(api_version, kind)?,
    }
    Ok(())
}

/// Fails for an `apiVersion` or `kind` that is almost one that queueside reads, because the object would be skipped.
fn reject_misspelled_type(api_version: &str, kind: &str) -> Result<(), FieldError> {
    let is_almost =
        |text: &str, known: &str| strsim::osa_distance(&text.to_lowercase(), &known.to_lowercase()) <= 2;
    let group = api_version.split('/').next().unwrap_or_default();
    if api_version.starts_with(GROUP)
        || is_almost(group, GROUP)
        || (api_version == "v1" && find_custom_kind(kind).is_some())
    {
        return Err(FieldError::new("apiVersion", format!("must be {API_VERSION}")));
    }
    if api_version.contains('/') {
        return Ok(());
    }
    match ["Secret", "Namespace"]
        .into_iter()
        .find(|known| is_almost(kind, known))
    {
        Some(known) if known == kind => Err(FieldError::new("apiVersion", "must be v1")),
        Some(known) => Err(FieldError::new(
            "kind",
            format!("{kind:?} is not a kind; did you mean {known:?}?"),
        )),
        None => Ok(()),
    }
}

fn find_custom_kind(name: &str) -> Option<Kind> {
    Kind::CUSTOM.into_iter().find(|kind| kind.name() == name)
}

/// Rejects a field of `object` that is not in `known_fields`, a whitespace-separated list.
fn validate_field_names(object: &Value, known_fields: &str) -> Result<(), FieldError> {
    let mut fields = object.as_object().into_iter().flat_map(|fields| fields.keys());
    match fields.find(|field| {
        !known_fields
            .split_whitespace()
            .any(|known_field| known_field == *field)
    }) {
        Some(field) => Err(FieldError::new(field, "unknown field")),
        None => Ok(()),
    }
}

fn parse_metadata(kind: Kind, object: &Value) -> Result<(ObjectKey, ObjectMeta), FieldError> {
    let build_missing_name_error = || FieldError::new("metadata.name", "is missing");
    let value = object.get("metadata").ok_or_else(build_missing_name_error)?;
    validate_field_names(value, METADATA_FIELDS).map_err(|error| error.with_parent("metadata"))?;
    let metadata: ObjectMeta = deserialize_field("metadata", value)?;
    let namespace = metadata
        .namespace
        .as_deref()
        .filter(|namespace| !namespace.is_empty())
        .unwrap_or("default");
    let name = metadata.name.as_deref().ok_or_else(build_missing_name_error)?;
    let key = ObjectKey::new(kind, namespace, name);
    validate_metadata(&key)?;
    Ok((key, metadata))
}

fn parse_resource(kind: &str, object: &Value) -> Result<Object, FieldError> {
    let kind = find_custom_kind(kind)
        .ok_or_else(|| FieldError::new("kind", "must be Broker, Queue, Topic or Endpoint"))?;
    validate_field_names(object, "apiVersion kind metadata spec status")?;
    let (key, metadata) = parse_metadata(kind, object)?;
    let spec_value = object
        .get("spec")
        .ok_or_else(|| FieldError::new("spec", "is missing"))?;
    let spec = Spec::parse(&key, spec_value)?;
    Ok(Object::Resource {
        key,
        spec,
        created: metadata.creation_timestamp.map(|time| time.0.as_second()),
        status_name: object["status"]["name"].as_str().map(str::to_owned),
    })
}

/// Reads `data`, then `stringData`, which overrides it. No error message contains a value.
fn parse_secret_data(secret: &Value) -> Result<SecretData, FieldError> {
    let mut data = SecretData::new();
    for section in ["data", "stringData"] {
        for key in SECRET_KEYS {
            let Some(value) = secret[section].get(key) else {
                continue;
            };
            let build_error = |message| FieldError::new(format!("{section}.{key}"), message);
            let text = value
                .as_str()
                .ok_or_else(|| build_error("must be a string: quote the value"))?;
            let text = if section == "data" {
                let bytes = STANDARD.decode(text.replace(['\r', '\n'], ""));
                let bytes = bytes.map_err(|_| build_error("is not base64: use stringData for plain text"))?;
                String::from_utf8(bytes)
                    .map_err(|_| build_error("is not valid UTF-8 after base64 decoding"))?
            } else {
                text.to_owned()
            };
            data.insert(key, SecretString(text));
        }
    }
    Ok(data)
}
