//! queueside's Kubernetes resource types, and their resolution to broker objects and sidecar configs.
//!
//! The crate performs no I/O, except in [`manifests::files`]. Data flows through its modules in this order:
//!
//! 1. [`spec`] and [`status`] define the resources, and [`schema`] generates their CRDs.
//! 2. The operator's watches, or [`manifests`], parse each [`resource::Spec`] into a [`catalog::Catalog`].
//! 3. [`resolve`] derives a sidecar's config and the [`model`] of what to provision, using the broker type's
//!    entry in [`dialects`] and the naming scheme in [`names`].

#![deny(missing_docs)]

pub mod catalog;
mod claim_index;
pub mod dialects;
pub mod error;
pub mod key;
pub mod manifests;
pub mod model;
pub mod names;
pub mod resolve;
pub mod resource;
pub mod schema;
pub mod selector;
pub mod spec;
pub mod status;
pub mod subjects;
pub mod suggestion;
pub mod units;
