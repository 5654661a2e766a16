mod fit;
mod gangs;
mod input;
mod packing;
mod queues;
mod refusals;
pub mod rules;
mod shares;
