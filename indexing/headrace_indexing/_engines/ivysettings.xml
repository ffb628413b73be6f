<!-- Spark's default adds a second repository, and prints pages of errors where it is out of reach. -->
<ivysettings>
  <settings defaultResolver="central"/>
  <resolvers>
    <ibiblio name="central" m2compatible="true"/>
  </resolvers>
</ivysettings>
