mod access;
mod apply;
mod crashes;
mod lookups;
mod races;
mod scheduling;
mod up;
