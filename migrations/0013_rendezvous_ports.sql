-- The port at which a gang's members meet. NULL outside gangs, and for a gang that was placed
-- before its node had an agent, or by a release that booked no ports.
ALTER TABLE claims ADD rendezvous_port integer;
CREATE INDEX claims_by_rendezvous_port ON claims (rendezvous_port) WHERE rendezvous_port IS NOT NULL;

-- From PyTorch's default port to the first of Linux's ephemeral ports.
CREATE SEQUENCE rendezvous_ports AS integer MINVALUE 29500 MAXVALUE 32767 CYCLE;
-- Two installations may share a machine, so they do not start at the same port.
SELECT setval('rendezvous_ports', 29500 + floor(random() * 1000)::integer);

-- The next port that no gang has. If the next hundred are all taken, the last of them: the gangs are
-- likely to be on different machines, and an agent gives a gang back if its port is in use.
CREATE FUNCTION next_rendezvous_port() RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    port integer;
BEGIN
    FOR attempt IN 1..100 LOOP
        port := nextval('rendezvous_ports');
        EXIT WHEN NOT EXISTS (SELECT FROM claims WHERE rendezvous_port = port);
    END LOOP;
    RETURN port;
END
$$;
