//! Other schedulers' manifests, read in Berth's terms. [`table`] lists all that is understood.

mod kinds;
mod metadata;
mod shares;
mod table;

pub use self::kinds::{
    KAI, KUEUE, VOLCANO, api_group, is_foreign_queue, kai_priority_of_group, to_native_kind,
};
pub use self::metadata::{Metadata, gang_name};
pub use self::shares::{ResourceRewrite, is_gpu_resource, translate_gpu_resources};
pub use self::table::KUEUE_QUEUE;
